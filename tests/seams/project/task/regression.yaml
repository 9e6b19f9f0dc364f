_target_: parts.Regression
