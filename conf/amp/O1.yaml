# fp32 weights under autocast, with a dynamic loss scale.
defaults: [/settings/amp/O1]
