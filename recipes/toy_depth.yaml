# The depth sample of msModelSlim's sparse training guide: random data and a linear model, to show the mechanics.
defaults:
  - override /model: toy
  - override /dataset: synthetic
  - override /optimizer: sgd
  - override /scheduler: constant
  - override /amp: O2
  - override /sparse: depth

epochs: 6
batch_size: 32
dataset:
  image_size: 32
  channels: 3
  num_classes: 10
  train_samples: 320  # 10 steps an epoch
  val_samples: 64
optimizer:
  lr: 0.1
  momentum: 0.0
  weight_decay: 0.0
sparse:
  epochs_each_stage: [2, 3, 1]
