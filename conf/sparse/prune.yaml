# Magnitude pruning during training.
defaults: [/settings/sparse/prune]
