# The rate is multiplied by gamma at each milestone.
defaults: [/settings/scheduler/multistep]
