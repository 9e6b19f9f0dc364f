# Through the datasets library: a name on the hub, or a folder of parquet files, of save_to_disk or of images.
kind: huggingface
name: null
subset: null  # the configuration, for a dataset that has several
train_split: null  # these three and label_column are looked for when unset
val_split: null
image_column: null
split_by: name
pixels: seen  # or stored, which published ImageNet accuracies are measured on
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment:
  crop: resized
  flip: true
