# An NVIDIA GPU.
kind: cuda
