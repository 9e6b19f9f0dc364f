# After Han et al. 2015, "Learning both Weights and Connections": LeNet-300-100 on MNIST with 12 times fewer weights.
# Published accuracy: 98.41% pruned, against 98.36% dense. They prune and retrain; this prunes on a ramp in one run.
# Add sparse=none for the dense run.
defaults:
  - override /model: lenet300
  - override /dataset: mnist
  - override /optimizer: sgd
  - override /scheduler: cosine
  - override /amp: O0
  - override /sparse: prune

epochs: 20
batch_size: 128

optimizer:
  lr: 0.05
  momentum: 0.9
  weight_decay: 0.0005

sparse:
  sparsity: 0.92
