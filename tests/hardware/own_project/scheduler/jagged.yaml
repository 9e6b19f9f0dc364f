_target_: frozen_numbers.Jagged
