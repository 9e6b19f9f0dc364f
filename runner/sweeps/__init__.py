"""Many jobs from one command: Hydra's multirun and its plugins, made to end in an answer."""
