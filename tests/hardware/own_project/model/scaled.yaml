_target_: frozen_numbers.Scaled
how: steady
