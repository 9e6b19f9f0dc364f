# torchvision's V1 recipe for ResNet-50, with the gradual magnitude pruning of Gale et al. 2019, "The State of Sparsity".
# Published accuracy: 75.58% top-1 at 80% sparsity, with their own training recipe.
defaults:
  - imagenet_resnet50
  - override /sparse: prune

sparse:
  sparsity: 0.8
  scope: layer
