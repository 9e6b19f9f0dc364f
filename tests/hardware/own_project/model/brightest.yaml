_target_: odd_parts.Brightest
