# The preset's choice. With an optimizer setting and no preset named, it is sgd.
defaults: [/settings/optimizer/auto]
