# The runner calls it with train=True and train=False.
_target_: shapes.Stripes
samples: 256
