# The preset's choice. It is resnet18 if pretrained, and convnet with a width or a number of blocks.
defaults: [/settings/model/auto]
pretrained: false
