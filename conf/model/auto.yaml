# The preset's choice. With any model setting, it is convnet.
defaults: [/settings/model/auto]
