"""Saves and loads models and compiled models."""
