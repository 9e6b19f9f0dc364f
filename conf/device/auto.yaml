# The first that is present of npu, cuda, mps and cpu.
kind: auto
tf32: true  # on a card, fp32 convolutions and matrix products may round their inputs to 10 bits
