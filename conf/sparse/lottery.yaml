# Lottery tickets: train, prune, rewind, repeat. `epochs` or `steps` is per round.
kind: lottery
rounds: 3          # prunings; round 0 is dense
rate: 0.2          # the fraction of survivors each pruning removes
output_rate: null  # another rate for the last layer
scope: global      # global (one threshold) or layer (the same fraction of each layer)
exclude: []        # layers that stay dense, by name or wildcard
rewind: weights    # weights (back to rewind_step) or lr (keep the trained weights)
rewind_step: 0     # the step of round 0 to rewind to; 0 is the initialisation
reinit_rounds: []  # controls: these rounds' masks on newly initialised weights
random_rounds: []  # controls: these rounds' masks, shuffled within each layer
