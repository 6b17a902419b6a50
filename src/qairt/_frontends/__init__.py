"""Readers that turn a user's model into an onnx-ir graph."""
