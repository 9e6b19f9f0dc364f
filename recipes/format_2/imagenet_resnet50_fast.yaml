# As released with checkpoint format 2. The remaining jobs of a sweep from then run under these values.
defaults:
  - override /model: resnet50
  - override /dataset: imagenet
  - override /optimizer: muon
  - override /scheduler: wsd
  - override /sparse: resolution

epochs: 100
batch_size: 1024
label_smoothing: 0.1

sparse:
  image_sizes: [96, 160, 224]
  epochs_each_stage: [48, 34, -1]  # 20%, 40% and 40% of the compute

dataset:
  augment:
    trivial_augment: true
    ramp_epochs: 82  # at full strength for the last stage

optimizer:  # AdamW's usual values at this batch size, since Muon's updates have AdamW's size
  lr: 0.002
  momentum: 0.9
  weight_decay: 0.05

scheduler:
  warmup_epochs: 5
  follows: compute
