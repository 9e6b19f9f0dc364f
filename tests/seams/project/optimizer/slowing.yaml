_target_: parts.Slowing
lr: 0.1
