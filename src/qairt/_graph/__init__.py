"""The means to read and rewrite an onnx-ir graph: readers, one builder, rules and passes."""
