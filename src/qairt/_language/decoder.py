"""Runs a model's binaries on one target, where the keys and values of its tokens stay."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from qairt._backends.options import RunOptions
from qairt._core.backends import HTP
from qairt._core.errors import UnsupportedError, warn
from qairt._core.fixed_point import dequantize, quantize
from qairt._core.tensors import Array, TensorSpec
from qairt._language import layout as names
from qairt._language.bundle import Bundle
from qairt._runtime.dispatch import Loader
from qairt._runtime.loaded import LoadedGraph
from qairt._targets.interface import Buffer, Splicer, Target

# For no more tokens than this, a step each takes less time than one chunk.
_FEW_TOKENS = 2
_SATURATED = 0x7BE0
"""The bits of a float16 within 2% of the largest."""


class Prediction(NamedTuple):
    """The logits after some tokens, a row each, and what computing them took."""

    logits: Array
    seconds: float
    doubt: str | None
    """What the guard saw, if a tensor reached the end of its range."""


class _Graphs:
    """The graph of each binary for one number of tokens, with memory for their caches."""

    def __init__(self, bundle: Bundle, loaders: list[Loader], tokens: int, target: Target) -> None:
        self.tokens, self._layout = tokens, bundle.description.layout
        options = RunOptions(verify="off")
        self.loaded = [
            loader.load(loader.model, self._layout.name_graph(part, tokens), options, target)
            for part, loader in enumerate(loaders)
        ]
        natives = (graph.manifest.native for graph in self.loaded)
        self.specs = {t.name: t for native in natives for t in (*native.inputs, *native.outputs)}
        self.session = self.loaded[0].session
        self.memory: dict[str, Buffer | Array] = {
            name: self.session.allocate(tensor) if self.session.has_buffers else _make_zeros(tensor)
            for name, tensor in self.specs.items()
            if name.startswith("past_")
        }
        self._plans = [self._plan(graph) for graph in self.loaded]

    def _plan(self, graph: LoadedGraph) -> tuple[list[str], dict[int, Buffer], int]:
        """Give the inputs' names, the outputs that stay, and the place of the one that does not."""
        native = graph.manifest.native
        kept = [self.memory.get(tensor.name) for tensor in native.outputs]
        buffers = {index: each for index, each in enumerate(kept) if isinstance(each, Buffer)}
        return [t.name for t in native.inputs], buffers, [k is None for k in kept].index(True)

    def run(self, part: int, tensors: dict[str, Array]) -> float:
        """Run one binary on `tensors`, add its result to them, and give the seconds."""
        graph, (inputs, buffers, result) = self.loaded[part], self._plans[part]
        given = [tensors[name] if name in tensors else self.memory[name] for name in inputs]
        if self.session.has_buffers:
            inference = graph.session.run_with_buffers(graph.native_name, given, buffers, False)
        else:
            inference = graph.session.run(graph.native_name, list(map(np.asarray, given)))
            for tensor, new in zip(
                graph.manifest.native.outputs, inference.outputs or (), strict=True
            ):
                if tensor.name in self.memory:
                    np.copyto(np.asarray(self.memory[tensor.name]), new)
        assert inference.outputs is not None
        tensors[self._layout.name_input(part + 1)] = inference.outputs[result]
        return inference.seconds

    def plan_copy(self, side: str, target: "_Graphs") -> Splicer:
        """Prepare to copy from this cache (`in`) or its new entries (`out`) into another's."""
        pairs = [
            (
                self.memory[names.name_cache(kind, layer, side)],
                target.memory[names.name_cache(kind, layer, "in")],
                axis,
            )
            for layer in range(self._layout.ends[-1])
            for kind, axis in names.CACHE_AXES.items()
        ]
        if self.session.has_buffers:
            return self.session.plan_splice(cast("list[tuple[Buffer, Buffer, int]]", pairs))

        def copy(first: int, to: int, count: int) -> None:
            for *arrays, axis in pairs:
                read, written = (np.asarray(array).swapaxes(0, axis) for array in arrays)
                written[to : to + count] = read[first : first + count]

        return copy


class Decoder:
    """One cache, and the tokens that it holds. The graphs for single tokens own it.

    Those for chunks need it in another shape, so theirs is a copy, brought up to date when used.
    """

    def __init__(self, bundle: Bundle, target: Target) -> None:
        self._layout = layout = bundle.description.layout
        self._embeddings = bundle.embeddings
        is_emulated = target.find_facts(HTP).emulated
        binaries = bundle.find_binaries(not is_emulated)
        if is_emulated and binaries[0].manifest.weight_sharing:
            raise UnsupportedError(
                f"This copy of {bundle.description.name!r} is for devices alone: the emulator "
                "cannot load shared weights. Name a device, or load the folder around it."
            )
        self._loaders = [Loader(binary) for binary in binaries]
        self._step = step = _Graphs(bundle, self._loaders, 1, target)
        self._chunk = chunk = _Graphs(bundle, self._loaders, layout.chunk, target)
        self._keep = {each.tokens: each.plan_copy("out", step) for each in (step, chunk)}
        self._update_copy = step.plan_copy("in", chunk)
        self._tokens: list[int] = []
        self._copied = 0
        self._follows: Sequence[int] | None = None
        """The list that `_tokens` is known to be the start of."""

        cos, sin = bundle.description.architecture.make_rotations(layout.context_length)
        self._turns = {
            n: _encode(t, step.specs[n]) for n, t in ((names.COS, cos), (names.SIN, sin))
        }
        self._open, hidden = _encode(np.array([0, names.HIDDEN_SCORE]), step.specs[names.MASK])
        self._masks = {}
        """By the number of tokens, the mask for an empty cache."""
        for count in (1, layout.chunk):
            length = layout.context_length
            self._masks[count] = np.where(np.tri(count, length, length - count), self._open, hidden)
            self._masks[count][:, :-count] = hidden

        self.record = step.loaded[0].record
        if not step.session.has_buffers:
            reason = "without a worker, it passes through the host for each token, which is slow"
            self.record = self.record._replace(unapplied={**self.record.unapplied, "cache": reason})
            warn(
                f"The cache of {bundle.description.name!r} cannot stay with the NPU: {reason}. "
                "Install Python 3.10 on the device, or run the saved model with Genie."
            )

    @property
    def is_lost(self) -> bool:
        first = next(iter(self._step.memory.values()))
        return isinstance(first, Buffer) and first.is_lost

    def close(self) -> None:
        for loader in self._loaders:
            loader.pool.close()

    def count_reusable(self, tokens: Sequence[int]) -> int:
        """Count the tokens at the start that need not run again. The last one always runs."""
        if tokens is self._follows:
            return min(len(self._tokens), len(tokens) - 1)
        pairs = enumerate(zip(self._tokens, tokens[:-1], strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self._tokens), len(tokens) - 1))

    def predict(self, tokens: Sequence[int]) -> Prediction:
        """Give the logits after the last token. A list that is given again may only have grown."""
        self._forget_from(self.count_reusable(tokens))
        self._follows, earlier = tokens, []
        while (left := len(tokens) - 1 - len(self._tokens)) > 0:
            graphs = self._step if left <= _FEW_TOKENS else self._chunk
            earlier.append(self._run(graphs, tokens, len(tokens) - 1, with_logits=False))
        last = self._run(self._step, tokens, len(tokens))
        doubt = next((each.doubt for each in (*earlier, last) if each.doubt), None)
        return Prediction(last.logits, last.seconds + sum(each.seconds for each in earlier), doubt)

    def predict_all(self, tokens: Sequence[int]) -> Iterator[Prediction]:
        """Give the logits after each token, a chunk at a time."""
        self._forget_from(0)
        self._follows = None
        while len(self._tokens) < len(tokens):
            yield self._run(self._chunk, tokens, len(tokens))

    def _forget_from(self, position: int) -> None:
        del self._tokens[position:]
        self._copied = min(self._copied, position)

    def _run(
        self, graphs: _Graphs, tokens: Sequence[int], end: int, with_logits: bool = True
    ) -> Prediction:
        """Run the tokens that follow those in the cache, up to `end` and as many as fit."""
        size, length, known = graphs.tokens, self._layout.context_length, len(self._tokens)
        # Near the end of the context, a chunk starts earlier and computes some tokens again.
        start = min(known, length - size)
        end = min(end, start + size)
        if graphs is self._chunk and self._copied < start:
            self._update_copy(self._copied, self._copied, start - self._copied)
            self._copied = start
        mask = self._masks[size].copy()
        mask[:, :start] = self._open
        padded = [*tokens[start:end], *[tokens[end - 1]] * (start + size - end)]
        tensors = {name: table[start : start + size] for name, table in self._turns.items()}
        tensors |= {names.MASK: mask, names.EMBEDDINGS: self._embeddings[padded]}
        tensors = {n: array.reshape(graphs.specs[n].fixed_shape) for n, array in tensors.items()}

        seconds, doubt, rows = 0.0, None, np.empty(0)
        for part in self._layout.parts if with_logits else self._layout.parts[:-1]:
            seconds += graphs.run(part, tensors)
            result = graphs.specs[self._layout.name_input(part + 1)]
            rows = tensors[result.name][0, known - start : end - start]
            doubt = doubt or _find_doubt(rows, result)
        # Nothing follows the last position, so the cache has no place for it.
        if count := min(end, length - 1) - known:
            self._keep[size](known - start, known, count)
        self._tokens += tokens[known:end]
        return Prediction(_decode(rows, result), seconds, doubt)


def _make_zeros(tensor: TensorSpec) -> Array:
    return np.zeros(tensor.fixed_shape, tensor.dtype)


def _encode(real: Array, tensor: TensorSpec) -> Array:
    return quantize(real, tensor.quantization) if tensor.quantization else real.astype(tensor.dtype)


def _decode(stored: Array, tensor: TensorSpec) -> Array:
    encoding = tensor.quantization
    return dequantize(stored, encoding) if encoding else stored.astype(np.float32)


def _find_doubt(stored: Array, tensor: TensorSpec) -> str | None:
    """Look for what the NPU leaves in place of an overflow. Integers compare faster than halves."""
    bits = stored.view(np.uint16)
    low, high = bits.min(), bits.max()
    if low == high:
        return f"{tensor.name!r} has become constant"
    if tensor.quantization and (low == 0 or high == 0xFFFF):
        return f"{tensor.name!r} has reached the end of its calibrated range"
    if not tensor.quantization and (bits & 0x7FFF).max() >= _SATURATED:
        return f"{tensor.name!r} has reached the end of fp16's range"
    return None
