# A shallow convolutional network with a whitening stem, for the fastest runs on CIFAR.
defaults: [/settings/model/quicknet]
