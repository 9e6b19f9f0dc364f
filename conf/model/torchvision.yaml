kind: torchvision
name: null  # any torchvision classifier
pretrained: false  # the publisher's weights and preprocessing
