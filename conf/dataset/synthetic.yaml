# Generated images that a model can learn: a pattern for each class, plus noise. Any size; needs no disk.
defaults: [/settings/dataset/synthetic]
image_size: 32
channels: 3
num_classes: 10
train_samples: 1280
val_samples: 256
mean: [0.5]
std: [0.25]
