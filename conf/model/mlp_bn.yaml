# A perceptron with BatchNorm, the model of Torchbearer's Apex example.
defaults: [/settings/model/mlp_bn]
