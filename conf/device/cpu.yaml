kind: cpu
