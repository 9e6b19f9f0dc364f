_target_: frozen_numbers.Meddling
