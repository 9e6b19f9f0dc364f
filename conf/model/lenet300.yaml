# LeNet-300-100, the perceptron of the pruning papers.
defaults: [/settings/model/lenet300]
