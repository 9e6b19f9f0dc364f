defaults: [width]
_target_: released_plugins.HalfThenWhole
damping: 0.5
