# Adam with decoupled weight decay.
kind: adamw
lr: 1.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01  # times lr, taken off the weights
decay_norms: true  # false: no weight decay on normalisation layers
decay_biases: true  # false: none on biases
