# The ResNet for CIFAR, of depth 6n+2.
defaults: [/settings/model/resnet20]
