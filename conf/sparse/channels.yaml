# Remove whole channels, for a model that is smaller and faster.
defaults: [/settings/sparse/channels]
