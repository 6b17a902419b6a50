"""Turns a float graph into one of integers, with ONNX Runtime's quantizer."""
