"""`sparse=channels`: how much each channel matters, how many of each set stay, and when they are cut."""
