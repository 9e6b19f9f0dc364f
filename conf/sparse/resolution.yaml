# Train the whole model on smaller images first.
kind: resolution
epochs_each_stage: null # [10,20,-1]: the smallest images, middling ones, then full size. null: by full_share
full_share: 0.6 # without epochs_each_stage: the part of the budget at full size
image_sizes: null # pixels for each stage. null: rising to the dataset's
shrink: resize # how an image gets smaller: resize (all of it, coarser) or crop (a random window)
batch_sizes: null # one for each stage. null: batch_size
lr_scales: null # a factor on the learning rate for each stage. null: 1
last_epoch_share: 1.0 # the part of the run's last epoch to train, for a last stage shorter than one
