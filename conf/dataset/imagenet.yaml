# ILSVRC-2012 as it is on your disk: folders, the original tars with the devkit, or WebDataset shards.
defaults: [/settings/dataset/imagenet]
pixels: stored  # torchvision's, which published accuracies are measured on
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment:
  crop: resized
  min_area: auto
  flip: true
