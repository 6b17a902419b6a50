"""Repairs that keep a graph's numbers within what fp16 and quantized integers can hold."""
