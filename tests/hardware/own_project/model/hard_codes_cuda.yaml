_target_: odd_parts.HardCodesCuda
