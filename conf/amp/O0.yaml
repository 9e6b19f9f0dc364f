# Everything in fp32.
defaults: [/settings/amp/O0]
