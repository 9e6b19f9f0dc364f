# As released with checkpoint format 2. The remaining jobs of a sweep from then run under these values.
defaults:
  - cifar10_resnet18
  - override /optimizer: muon
  - override /scheduler: wsd
  - override /sparse: compound

epochs: 8
batch_size: 512
label_smoothing: 0.25
optimizer:
  lr: 0.015
  weight_decay: 0.3
scheduler:
  warmup_epochs: 0.2
  decay_share: 0.9
sparse:
  epochs_each_stage: [7, -1]
  last_epoch_share: 0.05
  widths: [0.5, 1]
  depths: [0.5, 1]
  image_sizes: [32, 32]  # smaller ones save little behind a stem that divides the size by four
