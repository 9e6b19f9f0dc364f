# @package _global_
optimizer:
  lr: -1
