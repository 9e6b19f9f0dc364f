"""Growth in width and depth."""
