_target_: frozen_numbers.WarmingTask
