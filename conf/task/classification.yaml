# @package _global_
# One class for each image, trained with cross-entropy.
task:
  kind: classification
  class_weights: null  # balanced, or a number for each class
objective: val_acc1
