kind: convnet
width: 64
blocks: 4
