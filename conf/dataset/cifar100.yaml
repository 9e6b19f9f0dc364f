# The python or binary version, packed or not, or class folders. Downloaded when missing.
defaults: [/settings/dataset/cifar100]
root: data
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
augment:
  crop: padded
  padding: auto
  flip: true
