"""What a model is made of: which channels are coupled, which blocks repeat, and how its tensors change size."""
