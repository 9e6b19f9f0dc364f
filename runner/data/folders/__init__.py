"""Images in folders, read where they lie."""
