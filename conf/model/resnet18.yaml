# torchvision's ResNet-18.
defaults: [/settings/model/torchvision]
name: resnet18
