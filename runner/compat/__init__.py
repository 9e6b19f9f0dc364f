"""What `python -m runner.imagenet` needs of PyTorch's ImageNet example: its files, and links where it kept them."""
