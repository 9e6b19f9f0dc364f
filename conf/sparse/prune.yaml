# Magnitude pruning during training.
kind: prune
sparsity: 0.9      # the final fraction of prunable weights at zero
schedule: gradual  # gradual (a cubic ramp) or one_shot
start_epoch: null  # epochs before the first pruning; null fits it to the run
end_epoch: null    # epochs until the ramp ends; null fits it to the run
updates: 100       # prunings along the ramp
scope: global      # global (one threshold) or layer (the same fraction of each layer)
pattern: null      # N:M, such as '2:4': keep N of every M inputs; it sets the sparsity
exclude: []        # layers that stay dense, by name or wildcard
