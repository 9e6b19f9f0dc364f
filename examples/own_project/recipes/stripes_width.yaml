defaults:
  - override /model: shapenet
  - override /dataset: stripes
  - override /sparse: width

epochs: 4
batch_size: 16
workers: 0
optimizer:
  lr: 0.02
sparse:
  epochs_each_stage: [1, 1, -1]
