"""Datasets, read as people have them and served a batch at a time."""
