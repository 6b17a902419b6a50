"""Writes an ONNX model of one node, since the onnx package is slow to import and may be absent."""

from collections.abc import Mapping, Sequence

_ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6}
_IR_VERSION, _OPSET = 10, 21


def one_node(
    op_type: str, inputs: Mapping[str, str], result: str, shape: Sequence[int] | None = None
) -> bytes:
    """`inputs` and `result` are dtypes. The output is `y`, and `shape` is every tensor's."""
    node = b"".join(_field(1, name) for name in inputs) + _field(2, "y") + _field(4, op_type)
    graph = _field(1, node) + _field(2, op_type) + _field(12, _tensor("y", result, shape))
    graph += b"".join(_field(11, _tensor(name, dtype, shape)) for name, dtype in inputs.items())
    return _field(1, _IR_VERSION) + _field(7, graph) + _field(8, _field(2, _OPSET))


def _tensor(name: str, dtype: str, shape: Sequence[int] | None) -> bytes:
    form = _field(1, _ELEMENT_TYPES[dtype])
    if shape is not None:
        form += _field(2, b"".join(_field(1, _field(1, size)) for size in shape))
    return _field(1, name) + _field(2, _field(1, form))


def _field(number: int, value: int | str | bytes) -> bytes:
    """`number` is that of onnx.proto."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
