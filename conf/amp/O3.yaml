# Everything in half precision, with no loss scale.
kind: O3
