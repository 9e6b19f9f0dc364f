# The python or binary version, packed or not, or class folders. Downloaded when missing.
defaults: [/settings/dataset/cifar10]
root: data
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
augment:
  crop: padded
  padding: auto
  flip: true
