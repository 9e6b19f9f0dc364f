# The first that is present of npu, cuda, mps and cpu.
kind: auto
