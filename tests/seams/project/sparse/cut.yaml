_target_: parts.Cut
