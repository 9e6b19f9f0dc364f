# Through the datasets library: a name on the hub, or a folder of parquet files, of save_to_disk or of images.
defaults: [/settings/dataset/huggingface]
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment:
  crop: resized
  min_area: auto
  flip: true
