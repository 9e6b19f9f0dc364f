_target_: odd_parts.WithDropout
