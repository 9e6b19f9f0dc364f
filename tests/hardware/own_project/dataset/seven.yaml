_target_: odd_parts.SevenImages
