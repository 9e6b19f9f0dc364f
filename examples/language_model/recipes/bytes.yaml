defaults:
  - override /task: next_byte
  - override /model: transformer
  - override /dataset: text
  - override /optimizer: adamw

epochs: 8
batch_size: 16
optimizer:
  lr: 0.004
  decay_norms: false
