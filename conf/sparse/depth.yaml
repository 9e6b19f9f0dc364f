# Train with fewer repeated blocks first.
defaults: [/settings/sparse/depth]
