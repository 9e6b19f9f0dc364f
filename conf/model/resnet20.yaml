kind: resnet20
depth: 20  # 6n+2
width: 16  # of the first group
