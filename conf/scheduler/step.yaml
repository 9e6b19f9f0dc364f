# The rate is multiplied by gamma every step_size epochs.
defaults: [/settings/scheduler/step]
