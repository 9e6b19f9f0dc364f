# Evci et al. 2020, "Rigging the Lottery", appendix B: LeNet-300-100 on MNIST, its layers 99%, 89% and 0% sparse.
# Published error: 1.48% at the end, 1.44% at best. The other settings are the defaults of the authors' MNIST script.
# Their code differs in three ways. Its network starts from a uniform distribution, and ours from a Gaussian of the same
# variance. It skips the optimizer's step when it rewires. And it regrows places whose gradient is zero.
# Add sparse.regrow=none for the static control, or sparse.regrow=random for SET.
defaults:
  - override /model: lenet300
  - override /dataset: mnist
  - override /optimizer: sgd
  - override /scheduler: multistep
  - override /amp: O0
  - override /sparse: rigl

epochs: 200
batch_size: 100
log_every: 600

model:
  leak: 0.0

dataset:  # pixels from 0 to 1
  mean: [0.0]
  std: [1.0]

optimizer:
  lr: 0.2
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0001
  decay_biases: false

scheduler:
  milestones: [75, 95]
  gamma: 0.33333333

sparse:
  sparsity: 0.975  # what the three add up to
  layers:
    - {match: fc1, sparsity: 0.99}
    - {match: fc2, sparsity: 0.89}
    - {match: fc3, sparsity: 0.0}
  until: 0.41666667  # step 50,000 of 120,000
