# Everything in half precision, with no loss scale.
defaults: [/settings/amp/O3]
