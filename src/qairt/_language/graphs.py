"""Writes a decoder's graphs, in the forms that the compiler's timing models find fastest.

The cache is an input, and only its new entries are outputs. No head of keys is repeated. A chunk
attends one head at a time, and a single token with all heads as the rows of one product.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.quantized.functions import FIXED_RESULTS
from qairt._core.tensors import Array, Quantization
from qairt._graph.builder import Builder, Tensor
from qairt._graph.layers import normalize
from qairt._graph.rounding import round_to, store
from qairt._language import layout as names
from qairt._language.checkpoint import Layer
from qairt._language.layout import Layout
from qairt._language.weights import Weights, encode_peak

_OPSET = 21
_SHARES = FIXED_RESULTS["Sigmoid"]
_ONES = Quantization(1 / 255, 0, np.dtype(np.uint8))


def write_graph(weights: Weights, layout: Layout, part: int, tokens: int) -> ir.Model:
    writer = _Writer(weights, layout.name_graph(part, tokens), tokens, layout.context_length)
    writer.write(layout.list_layers(part), layout.name_input(part), layout.name_input(part + 1))
    return writer.model


class _Writer:
    """One graph under way. In a quantized one, each result is rounded as the peaks say."""

    def __init__(self, weights: Weights, name: str, tokens: int, context_length: int) -> None:
        self._weights, self._tokens, self._length = weights, tokens, context_length
        self._arch = weights.architecture
        graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=name)
        self.model = ir.Model(graph, ir_version=10)
        self._op = Builder(self.model, ir.Value(name="decoder"))
        self._layer: Layer = {}
        self._index = 0

    def write(self, layers: range, first: str, last: str) -> None:
        arch, tokens = self._arch, self._tokens
        self._index = (layers.start if layers else arch.layers) - 1
        x = self._take(first, (1, tokens, arch.width), self._encode("output"))
        x = self._reshape(x, 1, 1, tokens, arch.width)
        if layers:
            turns, whole = (1, 1, tokens, arch.head_size // 2), (1, 1, tokens, self._length)
            self._mask = self._take(names.MASK, whole, self._encode_mask())
            if self._weights.peaks is None:
                self._visible = self._op("Relu", self._mask + 1)
            self._cos, self._sin = (
                self._take(name, turns, encode_peak(1)) for name in (names.COS, names.SIN)
            )
            for self._index in layers:
                self._layer = self._weights.read_layer(self._index)
                x = self._write_mlp(self._write_attention(x))
        else:
            self._layer, self._index = {"head_norm": self._weights.read_last_norm()}, arch.layers
            x = self._write_head(self._normalize("head_norm", x))
        self._give(last, self._reshape(x, 1, tokens, -1))
        self._op.commit()

    def _write_head(self, x: Tensor) -> Tensor:
        """Multiply in blocks of the vocabulary, which a chunk runs over twice as fast."""
        blocks = self._weights.read_head()
        return self._join([self._round(self._multiply(x, *each), "head") for each in blocks], 3)

    def _write_attention(self, x: Tensor) -> Tensor:
        arch, normal = self._arch, self._normalize("attention_norm", x)
        queries, keys, values = (self._project(role, normal) for role in "qkv")
        group = arch.heads // arch.kv_heads
        all_queries = [self._rotate("q", "queries", q) for q in self._split_heads(queries, group)]
        new_keys = [
            self._move(self._narrow(self._rotate("k", "keys", k), "keys").transpose(0, 1, 3, 2))
            for k in self._split_heads(keys, 1)
        ]
        new_values = self._split_heads(self._narrow(values, "values"), 1)
        all_keys = self._extend_cache("key", new_keys)
        all_values = self._extend_cache("value", new_values)
        sharing = len(all_queries) // len(all_keys)
        heads = [
            self._attend(query, all_keys[index // sharing], all_values[index // sharing])
            for index, query in enumerate(all_queries)
        ]
        context = self._reshape(self._join(heads, 3), 1, 1, self._tokens, -1)
        return self._round(x + self._project("o", context), "middle")

    def _split_heads(self, x: Tensor, group: int) -> list[Tensor]:
        """Give a chunk's heads one by one, and a token's together, by their head of keys."""
        if self._tokens == 1:
            return [self._reshape(x, -1, 1, group, self._arch.head_size)]
        return self._split(x, 3, x.shape[3] // self._arch.head_size)

    def _rotate(self, projection: str, role: str, x: Tensor) -> Tensor:
        if f"{projection}_norm" in self._layer:
            x = self._normalize(f"{projection}_norm", x, self._arch.epsilon)
        first, second = (
            [self._round(half * table, role) for table in (self._cos, self._sin)]
            for half in self._split(x, 3, 2)
        )
        halves = first[0] - second[1], second[0] + first[1]
        return self._join([self._round(half, role) for half in halves], 3)

    def _extend_cache(self, kind: str, new: list[Tensor]) -> list[Tensor]:
        """Give the new entries out, and return them joined to the earlier ones."""
        axis, together = names.CACHE_AXES[kind], self._join(new, 0)
        shape = list(together.shape)
        shape[axis] = self._length - self._tokens
        past = self._take(names.name_cache(kind, self._index, "in"), shape, together.encoding)
        self._give(names.name_cache(kind, self._index, "out"), together)
        pairs = zip(self._split(past, 0, len(new)), new, strict=True)
        return [self._join(pair, axis) for pair in pairs]

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = self._round(query @ keys, "scores")
        if self._weights.peaks is None:
            # Genie clears only half of a cache of floats, and no sum hides what the rest may hold.
            scores = scores * self._visible
        scores = self._round(scores + self._mask, "scores")
        shares = self._round(self._op("Softmax", scores, axis=-1), _SHARES)
        return self._round(shares @ values, "context")

    def _write_mlp(self, x: Tensor) -> Tensor:
        normal = self._normalize("mlp_norm", x)
        gate, up = (self._project(role, normal) for role in ("gate", "up"))
        silu = self._round(gate * self._round(self._op("Sigmoid", gate), _SHARES), "silu")
        if "down" in self._layer:
            down = self._project("down", self._round(silu * up, "gated"))
        else:
            edge, terms = self._layer["down_usual"].shape[1], []
            for role, ends in (("down_usual", (0, edge)), ("down_huge", (edge, up.shape[3]))):
                left, right = (self._move(each.slice(3, *ends)) for each in (silu, up))
                terms.append(self._project(role, self._round(left * right, f"{role}_input")))
            down = self._finish("down", terms[0] + terms[1])
        return self._round(x + down, "output")

    def _normalize(self, role: str, x: Tensor, epsilon: float | None = None) -> Tensor:
        gains, epsilon = self._layer[role], epsilon or self._weights.epsilon
        if self._weights.peaks is None:
            return normalize(x, x.like(gains), None, epsilon, is_centred=False)
        # Every chip's norm takes gains of 8 bits, which hold only ones well enough.
        ones = store(self._op, np.ones_like(gains), _ONES)
        y = normalize(x, ones, None, epsilon, is_centred=False)
        if (gains != 1).any():
            y = self._round(y, encode_peak(gains.size**0.5)) * self._store(gains)
        return self._round(y, role)

    def _project(self, role: str, x: Tensor) -> Tensor:
        product = self._multiply(x, self._layer.pop(role), self._layer.get(f"{role}.scale"))
        return self._finish(role, product)

    def _multiply(self, x: Tensor, rows: Array, scales: Array | None) -> Tensor:
        op = self._op
        matrix = op.constant(rows.T)
        if scales is not None:
            zeros = op.constant(np.zeros(scales.shape, matrix.dtype))
            matrix = op("DequantizeLinear", matrix, op.constant(scales), zeros, axis=1)
        return x @ matrix

    def _finish(self, role: str, product: Tensor) -> Tensor:
        """Add a projection's bias, if it has one."""
        if (bias := self._layer.get(f"{role}.bias")) is None:
            return self._round(product, role)
        reach = self._find_peak(role) + float(np.abs(bias).max())
        return self._round(self._round(product, encode_peak(reach)) + self._store(bias), role)

    def _take(self, name: str, shape: Sequence[int], encoding: Quantization | None) -> Tensor:
        value = ir.val(name, ir.DataType.FLOAT, ir.Shape(shape))
        self.model.graph.inputs.append(value)
        return self._round(Tensor(self._op, value), encoding)

    def _give(self, name: str, x: Tensor) -> None:
        x.value.name = name
        self.model.graph.outputs.append(x.value)

    def _reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self._move(x.reshape(*shape))

    def _split(self, x: Tensor, axis: int, count: int) -> list[Tensor]:
        return list(map(self._move, x.split(axis, count)))

    def _join(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self._move(self._op.concat(parts, axis))

    def _move(self, x: Tensor) -> Tensor:
        """Give a result that only rearranges its operand the encoding of that."""
        is_done = self._weights.peaks is None or x.encoding
        return x if is_done else self._round(x, x.operands[0].encoding)

    def _narrow(self, x: Tensor, role: str) -> Tensor:
        """Round to 8 bits, which is what the NPU takes as a product's second operand."""
        return self._round(x, encode_peak(self._find_peak(f"cached_{role}"), np.uint8))

    def _round(self, x: Tensor, encoding: Quantization | str | None) -> Tensor:
        """Round to an encoding, or to that of the layer's tensor. A float graph rounds nothing."""
        if self._weights.peaks is None or encoding is None:
            return x
        return round_to(x, self._encode(encoding) if isinstance(encoding, str) else encoding)

    def _store(self, values: Array) -> Tensor:
        if self._weights.peaks is None:
            return self._op.constant(values)
        return store(self._op, values, encode_peak(float(np.abs(values).max())))

    def _find_peak(self, role: str) -> float:
        return self._weights.peaks[f"{self._index}.{role}"] if self._weights.peaks else 0

    def _encode(self, role: str) -> Quantization:
        return encode_peak(self._find_peak(role))

    def _encode_mask(self) -> Quantization:
        """Give the one encoding of all binaries, whose lowest value hides any layer's scores."""
        peaks = self._weights.peaks or {}
        most = max((peak for name, peak in peaks.items() if name.endswith(".scores")), default=1)
        return Quantization(float(np.float32(2 * most / 65535)), -65535, np.dtype(np.uint16))
