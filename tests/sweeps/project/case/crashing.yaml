# @package _global_
model:
  crash: true
