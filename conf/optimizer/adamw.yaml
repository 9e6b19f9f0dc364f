# Adam with decoupled weight decay.
defaults: [/settings/optimizer/adamw]
