kind: convnet
