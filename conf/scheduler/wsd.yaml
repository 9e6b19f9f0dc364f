# A warm-up, a plateau, then a straight fall.
defaults: [/settings/scheduler/wsd]
