"""Measurements against the targets. Run each as ``python -m benchmarks.NAME``."""
