# The best Imagenette accuracy that we get from 150 TFLOP, from scratch at 128 px. Needs the timm extra.
# Source: our own tuning, on a split of the training images. docs/benchmarks.md has the measured accuracy.
defaults:
  - override /model: timm
  - override /dataset: folder
  - override /optimizer: muon
  - override /scheduler: wsd
  - override /sparse: resolution

epochs: 23
batch_size: 128
label_smoothing: 0.1
model:
  name: resnet10t
dataset:
  image_size: 128
  augment:
    min_area: 0.35
optimizer:
  lr: 0.01
  weight_decay: 0.2
scheduler:
  warmup_epochs: 0.5
  decay_share: 0.8
  follows: compute
sparse:
  image_sizes: [48, 64, 96, 128]
  epochs_each_stage: [9, 8, 5, -1]
