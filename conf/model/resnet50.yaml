kind: torchvision
name: resnet50
pretrained: false  # the publisher's weights and preprocessing
