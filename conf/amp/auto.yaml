# The fastest safe level for this device and model, by a fixed rule.
kind: auto
