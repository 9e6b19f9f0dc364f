# The runner fills in in_channels and num_classes.
_target_: shapes.ShapeNet
width: 32
