# Weights & Biases. Needs the wandb extra, and `wandb login` unless it is offline.
defaults: [/settings/logger/wandb]
