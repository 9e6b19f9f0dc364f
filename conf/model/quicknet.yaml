kind: quicknet
width: 64  # of the first group; the other two have twice that
blocks: 1  # after the first convolution of each group
