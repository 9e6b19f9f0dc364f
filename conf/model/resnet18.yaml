kind: torchvision
name: resnet18
pretrained: false  # the publisher's weights and preprocessing
