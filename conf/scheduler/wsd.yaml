kind: wsd
decay_share: 0.6  # the last part of the run, over which the rate falls linearly
final_factor: 0.0  # the last rate, as a share of optimizer.lr
warmup_epochs: 0
warmup_start: 0.01  # as a share of optimizer.lr
per_epoch: false  # true: the rate changes only between epochs
