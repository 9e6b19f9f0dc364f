# Remove whole channels, for a model that is smaller and faster. sparse.speedup=2 says how much.
defaults: [/settings/sparse/channels]
