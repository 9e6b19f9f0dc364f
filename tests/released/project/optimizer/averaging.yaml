_target_: released_plugins.Averaging
lr: 0.3
keep: 0.5
