# The same rate throughout.
defaults: [/settings/scheduler/constant]
