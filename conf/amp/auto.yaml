# The fastest safe level for this device and model, by a fixed rule.
defaults: [/settings/amp/auto]
