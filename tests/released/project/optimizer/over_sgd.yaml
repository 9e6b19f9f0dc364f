defaults: [sgd]
_target_: torch.optim.SGD
dampening: 0.5
