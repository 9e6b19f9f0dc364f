# Weights & Biases. Needs the wandb extra, and `wandb login` unless it is offline.
kind: wandb
project: null   # null: WANDB_PROJECT, or else runner
entity: null    # the team; null: WANDB_ENTITY, or else your default
mode: null      # online or offline; null: WANDB_MODE, or else online
run_name: null  # null: the name of the run's folder
tags: []
timeout: 120    # seconds that the end of a run waits for the tracker, at most
