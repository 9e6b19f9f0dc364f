# Grow width, depth and image size together.
kind: compound
epochs_each_stage: null # [10,20,-1]: quarter scale, half scale, then full for the rest. null: by full_share
full_share: 0.6 # without epochs_each_stage: the part of the budget at full size
widths: null # a fraction of the channels for each stage, ending at 1. null: doubling
depths: null # a fraction of the repeated blocks for each stage, ending at 1. null: doubling
image_sizes: null # pixels for each stage. null: rising to the dataset's
shrink: resize # how an image gets smaller: resize (all of it, coarser) or crop (a random window)
batch_sizes: null # one for each stage. null: batch_size
lr_scales: null # a factor on the learning rate for each stage. null: 1
last_epoch_share: 1.0 # the part of the run's last epoch to train, for a last stage shorter than one
width_multiple: auto # channels round up to a multiple of this. auto: only when epochs_each_stage is null
init: preserve # how new units start: preserve (outputs unchanged), copy, or pairs (that cancel)
rescale: false # rescale old weights for their new fan-in, where a BatchNorm undoes it
cohort_lr: false # a learning rate for each stage's new weights, in proportion to their norm
rewarm: null # new weights warm up to this many times the learning rate, then return to it. null: no re-warming
rewarm_epochs: 1.0 # how long that takes
grow_heads: true # attention whose heads cannot change in size grows their number
keep_head_size: false # true: all attention grows the number of its heads, and not their size
keep_stem: true # the convolutions that open a residual network are not repeated blocks
shrink_trained: false # true lets the first stage cut down a model that comes trained
