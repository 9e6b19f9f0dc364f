# What a run of format 1 or 2 used for a setting that its config left out. These are facts about stored runs, so they
# stay as they are when a default changes. Each group's keys list the kinds that the values below them apply to.
# Not listed are the settings that every stored config has, and those that were unset and still are by default.
model:
  convnet: {width: 64, blocks: 4}
  resnet20: {depth: 20, width: 16}
  quicknet: {width: 32, blocks: 1}
  lenet300: {leak: 0.01}
  torchvision timm: {pretrained: false}
dataset:
  sample mnist fashion_mnist cifar10 cifar100 synthetic folder imagenet huggingface:
    labels_from: folders
    split_by: position
    pixels: stored
    reader_version: 1
  sample mnist fashion_mnist cifar10 cifar100 synthetic folder imagenet huggingface _target_:
    crop_mode: center
    augment: {ramp_epochs: 0.0}
optimizer:
  sgd npu_fused_sgd adam adamw npu_fused_adam muon _target_:
    decay_norms: true
    decay_biases: true
    decay_tokens: true
  sgd npu_fused_sgd: {lr: 0.1, momentum: 0.9, nesterov: false, weight_decay: 5.0e-4}
  adam adamw npu_fused_adam: {lr: 1.0e-3, betas: [0.9, 0.999], eps: 1.0e-8, weight_decay: 0.0}
  muon: {lr: 0.02, betas: [0.9, 0.99], eps: 1.0e-8, weight_decay: 0.1, momentum: 0.8, nesterov: true}
scheduler:
  cosine linear wsd step multistep constant _target_:
    warmup_epochs: 0.0
    warmup_start: 0.01
    per_epoch: false
    follows: epochs
  cosine linear wsd: {final_factor: 0.0}
  wsd: {decay_share: 0.6}
  step: {step_size: 30, gamma: 0.1}
  multistep: {milestones: [30, 60, 80], gamma: 0.1}
device:
  auto cpu cuda npu mps: {tf32: null, data_share: 0.1}
sparse:
  width depth compound resolution:
    last_epoch_share: 1.0
    width_multiple: auto
    init: preserve
    rescale: false
    cohort_lr: false
    full_share: null
    shrink: resize
    rewarm_epochs: 1.0
    grow_heads: false
    keep_head_size: false
    keep_stem: false
    shrink_trained: false
  prune: {sparsity: 0.9, schedule: gradual, updates: 100, scope: global}
  channels: {flops: 0.5, score: taylor, score_batches: 16, refit: false, cuts: 1, width_multiple: auto}
  lottery: {rounds: 3, rate: 0.2, scope: global, rewind: weights, rewind_step: 0}
  rigl: {sparsity: 0.9, distribution: auto, regrow: gradient, drop_fraction: 0.3, until: 0.75}
task:
  distillation: {temperature: 2.0, weight: 0.5}
