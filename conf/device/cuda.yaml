# An NVIDIA GPU.
kind: cuda
tf32: true  # on a card, fp32 convolutions and matrix products may round their inputs to 10 bits
