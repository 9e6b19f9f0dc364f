# The processor, on all of its cores.
defaults: [/settings/device/cpu]
