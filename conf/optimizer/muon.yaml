# Muon for convolutions and hidden linear layers, and AdamW for the rest.
kind: muon
lr: 0.02
momentum: 0.8
nesterov: true
weight_decay: 0.1  # times lr, taken off the weights
betas: [0.9, 0.99]  # these two are AdamW's
eps: 1.0e-8
decay_norms: false  # true: weight decay on normalisation layers too
decay_biases: false  # true: on biases too
