# IDX files, gzipped or not, in root or root/MNIST/raw. Downloaded when missing.
defaults: [/settings/dataset/mnist]
root: data
mean: [0.1307]
std: [0.3081]
