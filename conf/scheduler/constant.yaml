kind: constant
warmup_epochs: 0
warmup_start: 0.01  # as a share of optimizer.lr
per_epoch: false  # true: the rate changes only between epochs
