defaults: [convnet]
_target_: released_plugins.Perceptron
hidden: 8
