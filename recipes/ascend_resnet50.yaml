# Ascend's porting check: one epoch of PyTorch's ImageNet example. It has succeeded when checkpoint.pth.tar appears.
# Published accuracy: none for one epoch; torchvision's V1 recipe reaches 76.130% top-1 after 90.
defaults:
  - imagenet_resnet50

epochs: 1
batch_size: 128
workers: 40  # capped to the machine
