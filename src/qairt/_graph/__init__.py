"""The means to read and rewrite an onnx-ir graph: one builder, operator traits and passes."""
