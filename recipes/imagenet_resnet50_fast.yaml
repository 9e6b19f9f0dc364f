# ResNet-50 on ImageNet for a fifth of the compute of torchvision's V1 recipe.
# UNTRAINED: no accuracy is known, and the rates are not tuned.
# Source: the sizes of EfficientTrain++ (Wang et al., 2024), with what paid on Imagenette in docs/benchmarks.md.
defaults:
  - override /model: resnet50
  - override /dataset: imagenet
  - override /optimizer: muon
  - override /scheduler: wsd
  - override /sparse: resolution

epochs: 50
batch_size: 1024
label_smoothing: 0.1

sparse:
  image_sizes: [96, 160, 224]
  epochs_each_stage: [24, 22, -1]  # full size only at the end, while the rate dies away

dataset:
  augment:
    min_area: 0.35  # a short run has no time to learn from harder crops

optimizer:  # AdamW's usual values at this batch size, since Muon's updates have AdamW's size
  lr: 0.002
  momentum: 0.9
  weight_decay: 0.05

scheduler:
  warmup_epochs: 2.5
  follows: compute
