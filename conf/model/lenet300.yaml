kind: lenet300
leak: 0.01  # the slope below zero; 0 is a plain ReLU
