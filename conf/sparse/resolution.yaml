# Train the whole model on smaller images first.
defaults: [/settings/sparse/resolution]
