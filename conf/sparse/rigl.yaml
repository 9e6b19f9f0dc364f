# Sparse from the first step. Now and then, each layer trades its smallest weights for new ones.
kind: rigl
sparsity: 0.9       # the fraction of prunable weights that are masked, over all layers
distribution: auto  # erk, uniform or magnitude; auto is erk, or magnitude when weights= come with masks
layers: []          # sparsities of their own, such as [{match: head, sparsity: 0.5}]
exclude: []         # layers that stay dense, by name or wildcard
regrow: gradient    # gradient (RigL), or the controls: random (SET) and none (a static mask)
drop_fraction: 0.3  # of each layer's weights at first; it falls to 0 along a cosine
every: null         # steps between rewirings; null: 100, or fewer in a short run
until: 0.75         # the share of the run after which the masks are fixed
