"""What a model is made of: which channels are coupled, which blocks repeat, and how its tensors change size.

`trace` records a forward pass. From it, `blocks` finds what depth growth may leave out, and `coupling` ties together
the `extents` that must change as one. `widths` turns those into an `architecture`, checked by a trial run.
`resizing` then changes the tensors, for width growth and for `channels`, which removes some.
"""
