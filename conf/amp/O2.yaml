# A half-precision model with fp32 BatchNorm and master weights, and a dynamic loss scale.
defaults: [/settings/amp/O2]
