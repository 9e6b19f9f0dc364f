_target_: released_task.SquaredError
margin: 2.0
