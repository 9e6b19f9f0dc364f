kind: lenet300
