"""What a network is for: its inputs, its loss, its metrics and its predictions."""
