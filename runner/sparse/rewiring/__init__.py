"""Training that is sparse from the first step, and moves its connections: RigL and its controls."""
