"""What a run shows and leaves, and how runs compare. `run.py` leads to the first, and `comparison.py` to the second."""
