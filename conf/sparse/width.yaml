# Train with fewer channels first.
defaults: [/settings/sparse/width]
