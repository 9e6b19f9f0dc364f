# torchvision's V1 recipe for ResNet-50, grown in width on msModelSlim's schedule: 10 epochs at a quarter, 20 at half.
# Published accuracy: 76.130% top-1 for the dense recipe; we know of no figure for this schedule.
defaults:
  - imagenet_resnet50
  - override /sparse: width

sparse:
  epochs_each_stage: [10, 20, -1]
