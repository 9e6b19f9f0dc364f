kind: torchvision
name: resnet18
