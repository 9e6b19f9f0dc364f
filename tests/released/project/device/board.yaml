_target_: released_plugins.Board
