# The GPU of Apple silicon.
kind: mps
