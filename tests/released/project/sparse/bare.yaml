kind: width
