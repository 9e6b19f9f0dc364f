# The best CIFAR-10 accuracy that we get from a few minutes of one core, with no growth and no test-time views.
# Source: our own tuning, on a split of the training images. docs/benchmarks.md has the measured accuracy.
defaults:
  - override /model: quicknet
  - override /dataset: cifar10
  - override /optimizer: muon
  - override /scheduler: wsd

epochs: 5
batch_size: 512
label_smoothing: 0.2
dataset:
  augment:
    padding: 1
optimizer:
  lr: 0.03
  momentum: 0.6
  weight_decay: 0.2
scheduler:
  warmup_epochs: 0.2
  decay_share: 0.9
