"""Real observations, subtracted with default settings and compared with a simple baseline."""
