# The preset's choice: resolution for a ResNet that learns many photos from scratch on a CPU, and otherwise none.
defaults: [/settings/sparse/auto]
