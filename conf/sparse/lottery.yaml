# Lottery tickets: train, prune, rewind, repeat. `epochs` or `steps` is per round.
defaults: [/settings/sparse/lottery]
