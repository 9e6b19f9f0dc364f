# torchvision's ResNet-18 from scratch to 80% on CIFAR-10: the dense twin of cifar10_resnet18_fast.
# Source: our own tuning, on a split of the training images. docs/benchmarks.md has the measured accuracy.
defaults:
  - override /model: resnet18
  - override /dataset: cifar10
  - override /optimizer: sgd
  - override /scheduler: linear

epochs: 8
batch_size: 256
label_smoothing: 0.1
dataset:
  augment:
    padding: 1
optimizer:
  lr: 0.2
  nesterov: true
  weight_decay: 2.0e-3
  decay_norms: false
scheduler:
  warmup_epochs: 1
