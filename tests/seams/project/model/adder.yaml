_target_: parts.Adder
