# torchvision's ResNet-18 from scratch to about 80% on CIFAR-10, with Muon. A smaller network gets half the compute.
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
  follows: compute
sparse:
  epochs_each_stage: [7, -1]
  widths: [0.5, 1]
  depths: [0.5, 1]
  image_sizes: [32, 32]  # smaller ones save little behind a stem that divides the size by four
