# An NVIDIA GPU.
defaults: [/settings/device/cuda]
