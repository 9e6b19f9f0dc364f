# ILSVRC-2012 as it is on your disk: val in class folders, or flat with a label file or the devkit.
kind: imagenet
labels_from: auto
split_by: name
pixels: stored  # torchvision's, which published accuracies are measured on
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment:
  crop: resized
  flip: true
