kind: torchvision
name: null  # any torchvision classifier
