kind: torchvision
name: resnet50
