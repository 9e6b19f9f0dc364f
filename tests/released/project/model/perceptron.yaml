_target_: released_plugins.Perceptron
hidden: 8
