# SGD with momentum.
kind: sgd
lr: 0.1
momentum: 0.9
nesterov: false
weight_decay: 5.0e-4
decay_norms: true  # false: no weight decay on normalisation layers
decay_biases: true  # false: none on biases
