# Train the whole model, densely.
defaults: [/settings/sparse/none]
