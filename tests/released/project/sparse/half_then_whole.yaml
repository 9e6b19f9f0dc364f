_target_: released_plugins.HalfThenWhole
damping: 0.5
