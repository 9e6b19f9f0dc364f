# Everything in fp32.
kind: O0
