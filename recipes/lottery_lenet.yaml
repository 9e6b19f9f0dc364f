# Frankle and Carbin 2019, "The Lottery Ticket Hypothesis": LeNet-300-100 on MNIST.
# Published accuracy: with 21.1% of the weights left (round 7), 0.5 points above the re-initialised control;
# with 13.5% (round 9), over 0.3 points above dense; with 3.6% (round 15), equal to dense.
defaults:
  - override /model: lenet300
  - override /dataset: mnist
  - override /optimizer: adam
  - override /scheduler: constant
  - override /amp: O0
  - override /sparse: lottery

steps: 50000  # per round
batch_size: 60
log_every: 500

dataset:
  val_fraction: 0.08333334  # 55,000 to train on and 5,000 to validate on

optimizer:
  lr: 0.0012
  weight_decay: 0.0

sparse:
  rounds: 15
  rate: 0.2
  output_rate: 0.1
  scope: layer
  reinit_rounds: [7, 15]
