"""Loads a model for a backend and a target, and runs it. Nothing here judges a result."""
