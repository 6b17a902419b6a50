"""Turns a float graph into one of integers."""
