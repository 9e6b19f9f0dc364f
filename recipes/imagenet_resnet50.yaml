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

# One public training log of these settings (implus/PytorchInsight), which is reported to end at 76.30.
reference:
  - {epoch: 1, train_loss: 5.60, score: 17.3}
  - {epoch: 2, train_loss: 3.84, score: 31.4}
  - {epoch: 3, train_loss: 3.18, score: 37.8}
  - {epoch: 5, train_loss: 2.73, score: 44.7}
  - {epoch: 10, train_loss: 2.42, score: 50.1}
  - {epoch: 30, train_loss: 2.24, score: 52.0}
  - {epoch: 31, train_loss: 1.69, score: 68.3}
  - {epoch: 61, train_loss: 1.22, score: 74.3}
  - {epoch: 90, train_loss: 1.00, score: 75.5}
