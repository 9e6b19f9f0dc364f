# torchvision's ResNet-50.
defaults: [/settings/model/torchvision]
name: resnet50
