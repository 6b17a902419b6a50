"""Runs one case of the self-test, and compares its outputs with the CPU's and the emulator's."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from qairt._accuracy.tolerances import FP16
from qairt._compiler.compilation import compile_sources
from qairt._compiler.request import CompileOptions
from qairt._core.chips import Chip
from qairt._core.errors import AccuracyError, CompileError, QairtError, UnsupportedError
from qairt._core.metrics import measure_sqnr
from qairt._core.tensors import Values
from qairt._protocol.platforms import is_arm
from qairt.api._convert import convert
from qairt.api._estimate import estimate
from qairt.api._runnable import Runnable
from qairt.api._self_test.cases import Case
from qairt.api.compiled_model import CompiledModel
from qairt.api.configs.common import ExecutionResult
from qairt.api.converter.converter_config import CalibrationConfig
from qairt.api.model import Model

if TYPE_CHECKING:
    from qairt.api.configs.device import Device

_TIMED_RUNS, _EMULATED_RUNS = 50, 2
_SECONDS_FOR_A_CALL = 120.0


@dataclass
class Outcome:
    """What came of a case. An SQNR is that of the worst output, and infinite for equal ones."""

    name: str
    status: Literal["passed", "differs", "failed", "skipped"] = "passed"
    reason: str = ""
    quantized: bool = False
    cpu_db: float | None = None
    emulator_db: float | None = None
    seconds: float | None = None
    """The median of an inference, on whatever ran it."""
    estimated_seconds: float | None = None
    simulated_as: str | None = None


@dataclass(frozen=True)
class Bench:
    """Where the cases run."""

    device: "Device | None"
    chip: Chip
    """Its `fp16` must be known."""
    emulated: bool

    def run(self, case: Case) -> Outcome:
        outcome = Outcome(case.name)
        try:
            # What a warning would say is in the outcome.
            with warnings.catch_warnings(action="ignore"):
                self._run(case, outcome)
        except QairtError as error:
            outcome.status, outcome.reason = "failed", str(error)
        return outcome

    def _run(self, case: Case, outcome: Outcome) -> None:
        model, inputs = self._convert(case)
        try:
            options = CompileOptions(self.chip, **case.compile)
            compiled = CompiledModel._wrap(compile_sources([model._model], options))
        except (CompileError, UnsupportedError) as error:
            # Older chips lack floats, or weights of 16 bits.
            if self.chip.fp16 and case.bits != (16, 16):
                raise
            outcome.status, outcome.reason = "skipped", str(error)
            return
        outcome.quantized = compiled.quantized
        with model, compiled:
            call = {"device": self.device, "timeout": _SECONDS_FOR_A_CALL, **case.call}
            results = _infer(compiled, case, inputs, verify="off", **call)
            names = [tensor.name for tensor in model.output_tensors]
            outcome.cpu_db = _compare(names, _infer(model, case, inputs, verify="off"), results)
            if self.device is not None and not is_arm():
                emulated = _infer(compiled, case, inputs, verify="off")
                outcome.emulator_db = _compare(names, emulated, results)
            count = _EMULATED_RUNS if self.emulated else _TIMED_RUNS
            timed = compiled(inputs[0], verify="off", num_inferences=count, **call)
            outcome.seconds = timed.run.latency.median
            self._judge(compiled, case, inputs, call, outcome)
            # On a Snapdragon the compiler cannot take the place of a chip that has a timing model.
            if not is_arm():
                expected = estimate(compiled)
                outcome.estimated_seconds = expected.latency
                outcome.simulated_as = expected.simulated_as

    def _convert(self, case: Case) -> tuple[Model, list[Values]]:
        proto, inputs = case.build()
        model = convert(proto, samples=inputs if case.measured else None)
        is_float = not model.quantized and model.output_tensors[0].dtype.kind == "f"
        if bits := case.bits or ((8, 16) if is_float and not self.chip.fp16 else None):
            calibration = CalibrationConfig(
                dataset=inputs, weights_precision=bits[0], act_precision=bits[1], algorithms=[]
            )
            model = convert(proto, calibration_config=calibration)
        return model, inputs

    def _judge(
        self,
        compiled: CompiledModel,
        case: Case,
        inputs: list[Values],
        call: dict[str, Any],
        outcome: Outcome,
    ) -> None:
        try:
            results = _infer(compiled, case, inputs, verify=case.verify, **call)
        except AccuracyError as error:
            outcome.status, outcome.reason = "differs", f"From the CPU: {error}"
            return
        # The emulator has the NPU's own arithmetic, so even integers leave no more than rounding.
        if outcome.emulator_db is not None and outcome.emulator_db < FP16.quiet_db:
            outcome.status = "differs"
            outcome.reason = f"From the emulator, with an SQNR of {outcome.emulator_db:.0f} dB."
        elif unapplied := results[0].run.unapplied:
            outcome.status = "skipped" if self.emulated else "failed"
            outcome.reason = " ".join(f"{k} was not applied: {v}." for k, v in unapplied.items())


def _infer(model: Runnable, case: Case, inputs: list[Values], **call: Any) -> list[ExecutionResult]:
    if case.state is not None:
        fed = case.state.values()
        inputs = [inputs[0], *({k: v for k, v in x.items() if k not in fed} for x in inputs[1:])]
    return list(model.map(inputs, state=case.state, streams=1, **call))


def _compare(
    names: Sequence[str], expected: Sequence[ExecutionResult], actual: Sequence[ExecutionResult]
) -> float:
    pairs = zip(expected, actual, strict=True)
    ratios = (measure_sqnr(right[name], got[name]) for right, got in pairs for name in names)
    return min(ratios)
