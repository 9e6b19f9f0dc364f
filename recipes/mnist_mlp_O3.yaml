# Torchbearer's Apex example: a small MLP on MNIST, wholly in half precision, BatchNorm included.
defaults:
  - override /model: mlp_bn
  - override /dataset: mnist
  - override /optimizer: sgd
  - override /scheduler: constant
  - override /amp: O3

epochs: 10
batch_size: 128
optimizer:
  lr: 0.001
  momentum: 0.0
  weight_decay: 0.0
amp:
  dtype: float16  # bfloat16 has three bits fewer, and would round updates this small away
