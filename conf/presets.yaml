# What a training run takes for the settings that are left at `auto`. docs/benchmarks.md has the evidence.
# A value such as {images: {0: 32, 1000: 64}} depends on the run: 32 from 0 training images on, and 64 from 1,000 on.
scratch:
  least_images: 30000  # to be seen in all, so that a small dataset gets more epochs
  warmup_share: 0.05  # of the run
  settings:
    model: {pixels: {0: convnet, 64: resnet18}}
    batch_size: {images: {0: 32, 1000: 64, 20000: 256}}
    optimizer: muon
    optimizer.lr: {images: {0: 0.01, 20000: 0.02}}
    scheduler: wsd
    label_smoothing: 0.1
    dataset.augment.min_area: {epochs: {0: 0.5, 10: 0.35, 80: 0.08}}
    dataset.augment.padding: {epochs: {0: 1, 10: 2, 20: 4}}
  # What sparse=resolution means for photos, where none of its settings is given.
  small_images:
    least_pixels: 96
    least_images: 2000  # for it to be chosen unasked. With fewer, it is the data that is short, and not the time
    longer: 2  # times the epochs, where they are left open. That still costs less than the dense run
    batch_size: 128  # of the small stages, whose steps would otherwise be mostly Muon's
    settings: {sparse: resolution, sparse.image_sizes: [0.33, 0.5, 0.67, 1], sparse.full_share: 0.1}

finetune:
  least_images: 2400
  warmup_share: 0.1
  # Times the size of the weights, which differs tenfold between publishers. The more a head alone gets wrong, the
  # further the rest must move. Nothing holds the activations in check behind a frozen BatchNorm, so there it moves less.
  relative_lr: {head_error: {0: 0.004, 0.15: 0.007, 0.25: 0.012, 0.45: {batchnorms: {0: 0.03, 1: 0.012}}}}
  settings: &gentle
    batch_size: {images: {0: 16, 2000: 32, 10000: 64}}
    freeze_norm_stats: true
    label_smoothing: 0.1
    optimizer: muon
    optimizer.weight_decay: 0.01
    scheduler: wsd
    scheduler.decay_share: 0.9
    dataset.augment.min_area: 0.5
    dataset.augment.padding: 2

recovery:
  least_images: 4800
  warmup_share: 0.05
  # A cut that was refitted still knows much, and a high rate loses that, unless there is the data to learn it again.
  relative_lr: {flops_kept: {0: {images: {0: 0.02, 2000: 0.04}}, 0.2: {images: {0: 0.008, 2000: 0.006, 20000: 0.04}}}}
  settings:
    <<: *gentle
    batch_size: {images: {0: 16, 2000: {flops_kept: {0: 64, 0.2: 32}}, 20000: 256}}
    # After masks or a very deep cut, the stored statistics are too far off to train on.
    freeze_norm_stats: {images: {0: {flops_kept: {0: false, 0.2: true}}, 20000: false}}
