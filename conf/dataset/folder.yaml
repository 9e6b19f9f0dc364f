# A folder of images for each class, under root/train and root/val or directly under root; or tar files.
kind: folder
labels_from: auto  # class folders, a table or split lists. Or: folders, file_names
split_by: name
pixels: seen  # upright, on a white ground, with 16-bit images scaled to their range
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment:
  crop: resized
  flip: true
