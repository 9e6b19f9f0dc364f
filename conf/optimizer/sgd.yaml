# SGD with momentum.
defaults: [/settings/optimizer/sgd]
