# The rate falls in a straight line.
defaults: [/settings/scheduler/linear]
