"""Decides for each result of one loaded graph whether it needs verifying, and verifies it."""

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from qairt._accuracy.guard import Guard, Reading
from qairt._accuracy.limits import Breach, Limits
from qairt._compiler.conversion import specialize
from qairt._compiler.source import Source
from qairt._compiler.stages.files import open_stage
from qairt._compiler.stages.sources import make_stage_source
from qairt._core.findings import Verification, find_least_sure
from qairt._core.fixed_point import dequantize
from qairt._core.range_proof import WATCHES
from qairt._core.tensors import Values
from qairt._runtime.loaded import LoadedGraph, Step

if TYPE_CHECKING:
    from qairt._accuracy.verification import Verifier

_IS_REFERENCE = Verification("skipped", "the CPU is the reference")
_OFF = Verification("skipped", "verify is 'off'")
_NOT_FIRST = Verification("skipped", "verify is 'first', and an earlier call was verified")
_NO_SOURCE = Verification("skipped", "the source ONNX model is not at hand")
_GUARDED = Verification("skipped", "within the range verified before")
_MAX_FINGERPRINTS = 1 << 16


class Judge:
    """The judge of one loaded graph. It does not hold the graph, which can so be freed."""

    def __init__(self, graph: LoadedGraph, source: Source | None = None) -> None:
        """Set it up. `source` is for a stage, whose own source nothing else records."""
        options, self._source = graph.options, source
        self._stages: WeakKeyDictionary[LoadedGraph, Judge] = WeakKeyDictionary()
        self._options, self._manifest = options, graph.manifest
        self._limits = Limits(graph.manifest, calibrated=options.verify != "off")
        self._excuse: Verification | None = None
        """Why a result within the limits is not verified."""
        if graph.backend.is_reference:
            self._excuse = _IS_REFERENCE
        elif options.verify == "off":
            self._excuse = _OFF
        self.settled = None if self._limits else self._excuse
        """The verdict on every result, where there is nothing to look at."""
        self._guard = None if self._excuse else _make_guard(graph)
        natives = [tensor.name for tensor in graph.manifest.native.outputs]
        self._watches = natives.index(WATCHES) if WATCHES in natives else None
        self._verifier: Verifier | None = None
        self._has_looked_for_source = self._has_passed = False
        self._verdicts: dict[bytes, Verification] = {}

    def judge(self, step: Step) -> Verification:
        """Give the verdict on a step of this judge's graph."""
        graph, inputs = step.graph, self._make_real(step.inputs)
        breach = self._limits.find_breach(inputs) or self._limits.find_breach_in_stages(step)
        if self._excuse and not breach:
            return self._excuse
        outputs, given = graph.decode_as_real(step), step.inference.outputs or []
        reading: Reading | None = None
        if self._guard and not breach:
            watches = [] if self._watches is None else given[self._watches].tolist()
            reading = self._guard.read(inputs, outputs, watches)
            if self._guard.admits(reading):
                return _GUARDED
        verdict = self._verify(step, inputs, outputs, breach)
        if verdict.status == "passed":
            if self._guard and reading:
                self._guard.extend(reading, list(inputs), list(outputs))
            self._record_pass(graph, verdict)
        return verdict

    def list_samples(self, inputs: Values) -> list[Values]:
        """Give a call's inputs as samples of the source."""
        return list(_split(self._make_real(inputs), self._options.engine.batch_multiplier))

    def _record_pass(self, graph: LoadedGraph, verdict: Verification) -> None:
        if self._options.verify == "first" and not self._excuse:
            self._excuse = _NOT_FIRST
            self.settled = None if self._limits else _NOT_FIRST
        if not self._has_passed:
            self._has_passed = True
            graph.plan.artifact.note_verified(self._manifest.name, verdict)

    def _verify(
        self, step: Step, inputs: Values, outputs: Values, breach: Breach | None
    ) -> Verification:
        verifier = self._find_verifier(step.graph)
        if verifier is None:
            return Verification("failed", str(breach)) if breach else self._judge_open_stages(step)
        # A timed loop goes round the same inputs, and equal outputs need no second look.
        key = _hash_call(inputs, outputs) if self._options.schedule.repeats else None
        if key in self._verdicts:
            return self._verdicts[key]
        parts = self._options.engine.batch_multiplier
        pairs = zip(_split(inputs, parts), _split(outputs, parts), strict=True)
        # The float model of a quantized one lacks the tensors at which that was cut.
        has_stages = step.inference.stages and verifier.is_quantized == verifier.source.quantized
        by_stage = (lambda: self._judge_stages(step, verifier.source)) if has_stages else None
        verdict = find_least_sure([verifier.verify(*pair, breach, by_stage) for pair in pairs])
        if key is not None and len(self._verdicts) < _MAX_FINGERPRINTS:
            self._verdicts[key] = verdict
        return verdict

    def _judge_open_stages(self, step: Step) -> Verification:
        """Without the model's source, a stage with open shapes still has its own ONNX file."""
        if (verdict := self._judge_stages(step, None)).status == "failed":
            return verdict
        if self._options.verify == "first":
            self._excuse = _NO_SOURCE
        return _NO_SOURCE

    def _judge_stages(self, step: Step, source: Source | None) -> Verification:
        reasons = []
        for stage, own in step.inference.stages:
            graph, name = own.graph, own.graph.manifest.name
            if graph.backend.is_reference or not (source or stage.sha256):
                continue
            if graph not in self._stages:
                piece = graph.model
                if piece is step.graph.model:
                    piece = (
                        make_stage_source(source, name, stage.inputs, stage.outputs, True)
                        if source
                        else open_stage(graph.plan.artifact.entry.folder, stage.sha256 or "", name)
                    )
                    shapes = {n: array.shape for n, array in own.inputs.items()}
                    piece = piece if piece.is_static else specialize(piece, shapes, {})
                assert isinstance(piece, Source)
                self._stages[graph] = Judge(graph, piece)
            verdict = self._stages[graph].judge(own)
            if verdict.status != "passed":
                return verdict._replace(reason=f"In the stage {name!r}: {verdict.reason}")
            reasons.append(verdict.reason)
        return Verification("passed", ", ".join(reasons))

    def _find_verifier(self, graph: LoadedGraph) -> "Verifier | None":
        if not self._has_looked_for_source:
            from qairt._accuracy.reference import Runs
            from qairt._accuracy.verification import Verifier
            from qairt._compiler.storage.sources import find_source

            model = self._source or graph.model
            source = model if isinstance(model, Source) else find_source(model, graph.manifest)
            if source is not None:
                encoded = [b.source for b in (*graph.manifest.inputs, *graph.manifest.outputs)]
                # What is found of a quantized binary may be its float model.
                origin = graph.manifest.origin
                is_quantized = source.quantized or bool(origin and origin["quantized"])
                self._verifier = Verifier(source, Runs(graph), encoded, is_quantized)
            self._has_looked_for_source = True
        return self._verifier

    def _make_real(self, inputs: Values) -> Values:
        """Give the inputs as the source model takes them."""
        if not self._options.native_inputs:
            return inputs
        real = dict(inputs)
        encodings = {tensor.name: tensor.quantization for tensor in self._manifest.native.inputs}
        for binding in self._manifest.inputs:
            if self._options.is_native_input(name := binding.source.name):
                encoding = binding.source.quantization or encodings.get(binding.native or "")
                is_stored = real[name].dtype.kind != binding.source.dtype.kind
                array = dequantize(real[name], encoding) if encoding and is_stored else real[name]
                real[name] = array.astype(binding.source.dtype, copy=False)
        return real


def _make_guard(graph: LoadedGraph) -> Guard | None:
    """Make a guard, unless every call is verified, as is cheap beside an emulator."""
    artifact = graph.plan.artifact
    is_hardware = graph.target.is_device or not graph.record.emulated
    if not (graph.options.may_watch and is_hardware) or artifact.quantized:
        return None
    if not graph.backend.spec.saturates:
        return Guard(None)
    proof = artifact.get_range_proof(graph.manifest.name)
    return proof and Guard(proof)


def _split(arrays: Values, parts: int) -> Iterator[Values]:
    if parts == 1:
        return iter([arrays])
    pieces = zip(*(np.split(array, parts) for array in arrays.values()), strict=True)
    return (dict(zip(arrays, piece, strict=True)) for piece in pieces)


def _hash_call(inputs: Values, outputs: Values) -> bytes:
    digest = hashlib.sha256()
    for array in (*inputs.values(), *outputs.values()):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
