# 6,000 training and 2,000 held-out images of Fashion-MNIST, shipped in the package.
defaults: [/settings/dataset/sample]
mean: [0.2860]
std: [0.3530]
