"""Decides whether a result is right, finds the node that made it wrong, and repairs the model."""
