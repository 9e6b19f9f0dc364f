# The model of msModelSlim's sample. It is linear, so it shows mechanics and not accuracy.
defaults: [/settings/model/toy]
