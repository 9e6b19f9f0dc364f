"""What a run shows and leaves: console, TensorBoard, CSV, plots and sweep tables."""
