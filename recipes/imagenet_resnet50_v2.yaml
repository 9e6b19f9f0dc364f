# torchvision's V2 recipe for ResNet-50. Published accuracy: 80.858% top-1.
defaults:
  - override /model: resnet50
  - override /dataset: imagenet
  - override /optimizer: sgd
  - override /scheduler: cosine

epochs: 600
batch_size: 1024
label_smoothing: 0.1

dataset:
  train_size: 176
  resize: 232
  augment:
    trivial_augment: true
    erasing: 0.1
    mixup: 0.2
    cutmix: 1.0
    repeats: 4

optimizer:
  lr: 0.5
  momentum: 0.9
  weight_decay: 0.00002
  nesterov: false
  decay_norms: false
  decay_biases: true

scheduler:
  warmup_epochs: 5
  warmup_start: 0.01
  per_epoch: true

ema:
  decay: 0.99891
  every: 32
  warmup_epochs: 5
