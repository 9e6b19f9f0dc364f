_target_: released_plugins.Falling
