# TorchFusion's fp16 example: a Swish network on CIFAR-10, in half precision with fp32 master weights.
defaults:
  - override /model: swishnet
  - override /dataset: cifar10
  - override /optimizer: adam
  - override /scheduler: step
  - override /amp: O2

epochs: 30
batch_size: 32
optimizer:
  lr: 0.001
scheduler:
  step_size: 30
  gamma: 0.1
dataset:
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
  augment:
    crop: padded
    flip: true
