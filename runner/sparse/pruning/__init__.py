"""Magnitude pruning and lottery tickets."""
