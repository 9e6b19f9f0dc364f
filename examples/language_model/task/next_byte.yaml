_target_: bytelm.NextByte
