# @package _global_
# Classification that also learns from a trained model's outputs.
defaults: [/settings/task/distillation]
objective: val_acc1
