_target_: parts.Sums
