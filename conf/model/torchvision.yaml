# Any classifier of torchvision, by model.name.
defaults: [/settings/model/torchvision]
