# The aim of cifar10_resnet18_fast, with SGD in place of Muon. Most of the learning is done by the small stage.
# Source: our own tuning, on a split of the training images. docs/benchmarks.md has the measured accuracy.
defaults:
  - cifar10_resnet18
  - override /sparse: compound

epochs: 10
sparse:
  epochs_each_stage: [9, -1]
  last_epoch_share: 0.25
  widths: [0.75, 1]
  depths: [0.5, 1]
  image_sizes: [32, 32]  # smaller ones save little behind a stem that divides the size by four
