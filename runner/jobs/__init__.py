"""One job with its folder and ranks, and sweeps of many."""
