"""What each `mode=` does with an experiment's parts."""
