# Adam.
defaults: [/settings/optimizer/adam]
