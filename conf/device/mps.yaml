# The GPU of Apple silicon.
defaults: [/settings/device/mps]
