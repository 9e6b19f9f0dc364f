_target_: frozen_numbers.Lagging
lr: 0.05
