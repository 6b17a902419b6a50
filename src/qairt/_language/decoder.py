"""Runs a model's binaries on one target, where the keys and values of its tokens stay."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qairt._backends.options import RunOptions
from qairt._core.backends import HTP
from qairt._core.errors import UnsupportedError, warn
from qairt._core.fixed_point import dequantize, quantize
from qairt._core.tensors import Array, TensorSpec
from qairt._language import layout as names
from qairt._language.brief_sessions import BriefPool
from qairt._language.bundle import Bundle
from qairt._language.layout import Layout
from qairt._runtime.dispatch import Loader
from qairt._runtime.host_buffers import HostBuffer, plan_on_host
from qairt._targets.interface import Buffer, Chain, Link, RunChain, Target

# For no more tokens than this, a step each takes less time than one chunk.
_FEW_TOKENS = 2
_GIVEN = (names.EMBEDDINGS, names.MASK, names.COS, names.SIN)
_SATURATED = 0x7BE0
"""The bits of a float16 within 2% of the largest."""


class Prediction(NamedTuple):
    """The logits after some tokens, a row each, and what computing them took."""

    logits: Array
    seconds: float
    doubt: str | None
    """What the guard saw, if a tensor reached the end of its range."""


class _Graphs:
    """The graph of each binary for one number of tokens, with a buffer for each tensor."""

    def __init__(self, layout: Layout, loaders: list[Loader], tokens: int, target: Target) -> None:
        self.tokens, self._layout, options = tokens, layout, RunOptions(verify="off")
        self.loaded = [
            loader.load(loader.model, layout.name_graph(part, tokens), options, target)
            for part, loader in enumerate(loaders)
        ]
        natives = (graph.manifest.native for graph in self.loaded)
        tensors = {t.name: t for native in natives for t in (*native.inputs, *native.outputs)}
        self.session = session = self.loaded[0].session
        allocate = session.allocate if session.has_buffers else HostBuffer
        self.plan = session.plan_chain if session.has_buffers else plan_on_host
        self.buffers = {name: allocate(tensor) for name, tensor in tensors.items()}
        self.results = [self.buffers[layout.name_input(part + 1)] for part in layout.parts]

    def plan_run(self, cache: "_Graphs", with_logits: bool) -> RunChain:
        """Prepare to run the binaries in turn, and to add the new entries to a cache."""
        count, links = len(self.loaded) - (not with_logits), []
        for graph in self.loaded[:count]:
            sides = graph.manifest.native.inputs, graph.manifest.native.outputs
            buffers = ([self.buffers[tensor.name] for tensor in side] for side in sides)
            links.append(Link(graph.session, graph.native_name, *buffers))
        writes = [self.buffers[name] for name in _GIVEN]
        return self.plan(Chain(writes, links, self.results[:count], self.pair("out", cache)))

    def pair(self, side: str, cache: "_Graphs") -> list[tuple[Buffer, Buffer, int]]:
        """Pair this cache (`in`), or its new entries (`out`), with a cache to copy them into."""
        return [
            (
                self.buffers[names.name_cache(kind, layer, side)],
                cache.buffers[names.name_cache(kind, layer, "in")],
                axis,
            )
            for layer in range(self._layout.ends[-1])
            for kind, axis in names.CACHE_AXES.items()
        ]


class Decoder:
    """One cache, and the tokens that it holds. The graphs for single tokens own it.

    Those for chunks need it in another shape, so theirs is a copy, brought up to date when used.
    A brief decoder loads each binary anew for each run, which is slow but takes little memory.
    """

    def __init__(self, bundle: Bundle, target: Target, is_brief: bool = False) -> None:
        self._layout = layout = bundle.description.layout
        self._embeddings = bundle.embeddings
        is_emulated = target.find_facts(HTP).emulated
        binaries = bundle.find_binaries(not is_emulated)
        if is_emulated and binaries[0].manifest.weight_sharing:
            raise UnsupportedError(
                f"This copy of {bundle.description.name!r} is for devices alone: the emulator "
                "cannot load shared weights. Name a device, or load the folder around it."
            )
        self._loaders = [Loader(binary, BriefPool() if is_brief else None) for binary in binaries]
        self._step = step = _Graphs(layout, self._loaders, 1, target)
        self._chunk = chunk = _Graphs(layout, self._loaders, layout.chunk, target)
        self._runs = {
            (graphs.tokens, with_logits): graphs.plan_run(step, with_logits)
            for graphs in (step, chunk)
            for with_logits in (False, True)
        }
        self._update_copy = step.plan(Chain(splices=step.pair("in", chunk)))
        self._tokens: list[int] = []
        self._copied = 0
        self._doubted: int | None = None
        """Where the first run starts that the guard has doubted."""
        self._follows: Sequence[int] | None = None
        """The list that `_tokens` is known to be the start of."""

        mask, turns = (step.buffers[name].tensor for name in (names.MASK, names.COS))
        tables = bundle.description.architecture.make_rotations(layout.context_length)
        self._cos, self._sin = (_encode(table, turns) for table in tables)
        self._open, hidden = _encode(np.array([0, names.HIDDEN_SCORE]), mask)
        self._masks = {}
        """By the number of tokens, the mask for an empty cache."""
        for count in (1, layout.chunk):
            length = layout.context_length
            self._masks[count] = np.where(np.tri(count, length, length - count), self._open, hidden)
            self._masks[count][:, :-count] = hidden

        self.record = step.loaded[0].record
        if not (step.session.has_buffers or is_brief):
            reason = "without a worker, it passes through the host for each token, which is slow"
            self.record = self.record._replace(unapplied={**self.record.unapplied, "cache": reason})
            warn(
                f"The cache of {bundle.description.name!r} cannot stay with the NPU: {reason}. "
                "Install Python 3.10 on the device, or run the saved model with Genie."
            )

    @property
    def is_lost(self) -> bool:
        return self._step.results[0].is_lost

    def close(self) -> None:
        for loader in self._loaders:
            loader.pool.close()

    def count_reusable(self, tokens: Sequence[int]) -> int:
        """Count the tokens at the start that need not run again. The last one always runs."""
        if tokens is self._follows:
            return min(len(self._tokens), len(tokens) - 1)
        # What was doubted runs again, so that each reply that rests on it is doubted too.
        pairs = list(zip(self._tokens[: self._doubted], tokens[:-1], strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))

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
        if self._doubted is not None and self._doubted >= position:
            self._doubted = None

    def _run(
        self, graphs: _Graphs, tokens: Sequence[int], end: int, with_logits: bool = True
    ) -> Prediction:
        """Run the tokens that follow those in the cache, up to `end` and as many as fit."""
        size, length, known = graphs.tokens, self._layout.context_length, len(self._tokens)
        # Near the end of the context, a chunk starts earlier and computes some tokens again.
        start = min(known, length - size)
        end = min(end, start + size)
        if graphs is self._chunk and self._copied < start:
            self._update_copy((), (self._copied, self._copied, start - self._copied))
            self._copied = start
        mask = self._masks[size].copy()
        mask[:, :start] = self._open
        padded = [*tokens[start:end], *[tokens[end - 1]] * (start + size - end)]
        places = slice(start, start + size)
        given = self._embeddings.take(padded, 0), mask, self._cos[places], self._sin[places]
        # Nothing follows the last position, so the cache has no place for it.
        slots = known - start, known, min(end, length - 1) - known
        inference = self._runs[size, with_logits](given, slots)
        self._tokens += tokens[known:end]

        # Between binaries lie tensors of one shape, which are looked at together.
        results, rows = inference.outputs or [], slice(known - start, end - start)
        hidden = np.concatenate(results[: len(self._layout.ends)])[:, rows]
        doubt = _find_doubt("a tensor between layers", hidden)
        if doubt and self._doubted is None:
            self._doubted = known
        if not with_logits:
            return Prediction(np.empty(0), inference.seconds, doubt)
        stored = results[-1][0, rows]
        doubt = doubt or _find_doubt("the tensor of logits", stored)
        return Prediction(_decode(stored, graphs.results[-1].tensor), inference.seconds, doubt)


def _encode(real: Array, tensor: TensorSpec) -> Array:
    return quantize(real, tensor.quantization) if tensor.quantization else real.astype(tensor.dtype)


def _decode(stored: Array, tensor: TensorSpec) -> Array:
    if tensor.quantization:
        return dequantize(stored, tensor.quantization)
    # numpy takes six times as long to widen halves as it does to move their bits into place.
    bits = np.left_shift(stored.view(np.int16), 13, dtype=np.int32)
    bits &= ~0x70000000
    real = bits.view(np.float32)
    real *= 2.0 ** (127 - 15)
    return np.asarray(real)


def _find_doubt(subject: str, stored: Array) -> str | None:
    """Look for what the NPU leaves in place of an overflow. Integers compare faster than halves."""
    bits = stored.view(np.uint16)
    high = int(bits.max())
    if bits.item(0) == bits.item(-1) == high and bits.min() == high:
        return f"{subject} has become constant"
    if stored.dtype != np.float16:
        is_at_end = high == 0xFFFF or bits.min() == 0
        return f"{subject} has reached the end of its calibrated range" if is_at_end else None
    # Without a sign the most negative half is the highest, and with one the most positive.
    if max(high & 0x7FFF, int(stored.view(np.int16).max())) >= _SATURATED:
        return f"{subject} has reached the end of fp16"
    return None
