kind: quicknet
width: 32  # of the first group; the other two have three times that
blocks: 1  # after the first convolution of each group
