# The preset's choice: resolution for a ResNet that learns many photos from scratch, and otherwise none.
defaults: [/settings/sparse/auto]
