# @package _global_
# Classification that also learns from a trained model's outputs.
task:
  kind: distillation
  teacher: null     # a run folder or a weights file
  temperature: 2.0  # softens both models' probabilities
  weight: 0.5       # the teacher's share of the loss; the labels have the rest
  class_weights: null  # balanced, or a number for each class
objective: val_acc1
