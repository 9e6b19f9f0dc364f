# Sparse from the first step. Now and then, each layer trades its smallest weights for new ones.
defaults: [/settings/sparse/rigl]
