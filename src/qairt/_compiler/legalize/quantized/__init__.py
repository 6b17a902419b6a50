"""Repairs of what the NPU gets wrong, or cannot compile, only on integers."""
