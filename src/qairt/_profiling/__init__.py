"""Summaries, text and traces of profiles."""
