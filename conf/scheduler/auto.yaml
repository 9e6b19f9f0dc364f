# The preset's choice. With an optimizer setting and no preset named, it is cosine.
defaults: [/settings/scheduler/auto]
