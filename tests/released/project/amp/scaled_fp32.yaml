_target_: released_plugins.scaled_fp32
loss_scale: 8.0
