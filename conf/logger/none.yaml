# metrics.csv, TensorBoard and the pictures are always written. An option here adds a tracker.
defaults: [/settings/logger/none]
