"""Unstructured sparsity, held by masks: magnitude pruning, lottery tickets and RigL."""
