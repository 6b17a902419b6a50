"""The checked options of execution providers."""
