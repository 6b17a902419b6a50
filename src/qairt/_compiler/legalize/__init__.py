"""Rewrites that make a graph run, and run rightly, on the NPU."""
