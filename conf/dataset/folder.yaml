# A folder of images for each class, under root/train and root/val or directly under root; or tar files.
defaults: [/settings/dataset/folder]
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment:
  crop: resized
  min_area: auto
  flip: true
