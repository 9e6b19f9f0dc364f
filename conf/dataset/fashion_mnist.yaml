# IDX files, gzipped or not, in root or root/FashionMNIST/raw. Downloaded when missing.
defaults: [/settings/dataset/fashion_mnist]
root: data
mean: [0.2860]
std: [0.3530]
