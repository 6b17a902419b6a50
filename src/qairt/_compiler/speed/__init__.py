"""Rewrites that make a right graph faster on the NPU. docs/speed.md has what each gains."""
