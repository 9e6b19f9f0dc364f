# The rate falls along half a cosine.
defaults: [/settings/scheduler/cosine]
