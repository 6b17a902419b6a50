"""Rewrites what quantizers, optimizers and old exporters leave in a file as plain ONNX."""
