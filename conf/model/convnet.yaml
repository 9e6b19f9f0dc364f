# A small residual network, for quick runs on small images.
defaults: [/settings/model/convnet]
