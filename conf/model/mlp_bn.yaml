kind: mlp_bn
