# The preset's choice. With a rate and no preset named, it is sgd.
defaults: [/settings/optimizer/auto]
