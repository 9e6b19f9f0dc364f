# The preset's choice. With an optimizer or a rate, and no preset named, it is cosine.
defaults: [/settings/scheduler/auto]
