# Grow width, depth and image size together.
defaults: [/settings/sparse/compound]
