# torchvision's V1 recipe for ResNet-50, which PyTorch's ImageNet example also follows.
# Published accuracy: 76.130% top-1.
defaults:
  - override /model: resnet50
  - override /dataset: imagenet  # a random resized crop of 224 and a flip; validated at 256/224
  - override /optimizer: sgd
  - override /scheduler: step

epochs: 90
batch_size: 256

optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.0001
  nesterov: false
  decay_norms: true
  decay_biases: true

scheduler:
  step_size: 30
  gamma: 0.1
