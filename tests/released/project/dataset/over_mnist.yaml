defaults: [mnist]
_target_: released_plugins.BrightRows
samples: 48
