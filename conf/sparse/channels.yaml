# Remove whole channels, for a model that is smaller and faster.
kind: channels
flops: 0.5            # the share of the forward FLOPs to keep, at most
score: taylor         # what ranks channels: taylor (the effect on the loss) or magnitude
score_batches: 16     # training batches that the Taylor score is taken on, before each cut
cuts: 1               # each takes the same share of what is left
start_epoch: null     # epochs before the first cut; null: none from weights=, else a quarter of the run
end_epoch: null       # epochs before the last of several cuts; null fits it to the run
width_multiple: auto  # widths are multiples of this; auto: 16, or less where the target needs it
exclude: []           # layers that keep their output channels, by name or wildcard
