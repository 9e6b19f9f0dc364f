_target_: parts.Watch
