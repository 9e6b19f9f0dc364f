"""Weights files: reading, fitting them to a model, and export."""
