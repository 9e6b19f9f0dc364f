# @package _global_
# One class for each image, trained with cross-entropy.
task:
  kind: classification
objective: val_acc1
