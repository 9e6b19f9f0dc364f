# The model of TorchFusion's fp16 example.
defaults: [/settings/model/swishnet]
