# torchvision's ResNet-18 from scratch to 80% on CIFAR-10. Muon and a small first stage earn the time. The last stage
# only gives the result ResNet-18's shape, so the run warns that it gets next to no learning rate.
# Source: our own tuning, on a split of the training images. docs/benchmarks.md has the measured accuracy.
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
