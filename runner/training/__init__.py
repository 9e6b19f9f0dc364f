"""The loop, evaluation, the schedule and checkpoints."""
