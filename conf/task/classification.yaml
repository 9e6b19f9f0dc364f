# @package _global_
# One class for each image, trained with cross-entropy.
defaults: [/settings/task/classification]
objective: val_acc1
