"""Runs ONNX's own operator cases on the HTP emulator, through qairt and through the stock provider.

    python benchmarks/operators.py                       # all cases, both sides
    python benchmarks/operators.py --only 'resize|pool' --side qairt --list
    python benchmarks/operators.py --sample 100
    python benchmarks/operators.py --side qairt --write tests/operators/verdicts.txt
    python benchmarks/operators.py --quantized           # in w8a16, as QCS6490

The cases are those on plain numpy number types that ONNX Runtime's CPU provider passes. qairt runs
with verify="off", so that verification does not catch what a repair has missed. The exit status is
1 if qairt gives a wrong answer, uses the CPU unasked, crashes, or fails without a reason.

With --quantized, each side quantizes the same float model with its own quantizer, calibrated on the
case's input. The results are held to the float cases' expected values and tolerance.
"""

import argparse
import enum
import functools
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

SM8650, QCS6490 = "57", "93"
# The messages that give a reason and a remedy: for a node, an input, or a constant graph.
REFUSALS = re.compile(
    r"cannot run on|outside the limits|nothing for the NPU to do"
    # The quantizer's: for NaN or infinity, a graph that computes nothing, and an old opset.
    r"|needs finite values|holds NaN or infinity|nothing to quantize|cannot be quantized in its"
)
# The inputs that hold weights and bounds. The cases feed them, and a trained model stores them.
WEIGHTS = {
    **dict.fromkeys(
        ["CausalConvWithState", "Clip", "Conv", "ConvTranspose", "Gemm", "PRelu"], (1, 2)
    ),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (1, 2, 3, 7)),
    **{f"{kind}Normalization": (1, 2, 3, 4) for kind in "Batch Group Instance Layer RMS".split()},
    **dict.fromkeys(["Pad", "STFT"], (2,)),
}


class Verdict(enum.Enum):
    RIGHT = "Right, all on the NPU"
    COPIES = "Right, but the NPU only copies"
    CONSTANT = "Right, a constant: nothing to run"
    REFUSED = "Refused with a reason"
    PARTLY_CPU = "Right, silently partly on CPU"
    CPU = "Right, silently all on CPU"
    WRONG = "Wrong, silently"
    OPAQUE = "Opaque error"
    KILLED = "Process killed"


ACCEPTABLE = (Verdict.RIGHT, Verdict.COPIES, Verdict.CONSTANT, Verdict.REFUSED)


class Case(NamedTuple):
    name: str
    model: bytes
    inputs: dict[str, np.ndarray]
    expected: list[np.ndarray]
    quantized: bool = False


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


def agrees(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    """Within rtol 2e-2, and atol 1e-2 of the largest finite magnitude (at least 1)."""
    for found, wanted in zip(actual, expected, strict=True):
        found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
        atol = 1e-2 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        if found.shape != wanted.shape or not np.allclose(found, wanted, 2e-2, atol, True):
            return False
    return True


def collect(only: str = "", sample: int | None = None, quantized: bool = False) -> list[Case]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose.
        found = collect_testcases(None)
    cases = []
    for case in found:
        inputs, outputs = case.data_sets[0]
        name = case.name.removeprefix("test_")
        if "_expanded" in name or not re.search(only, name):
            continue
        if all(map(_is_plain, [*inputs, *outputs])):
            names = (value.name for value in case.model.graph.input)
            feed = dict(zip(names, map(np.asarray, inputs), strict=True))
            cases.append(Case(name, case.model.SerializeToString(), feed, list(outputs)))
    if quantized:
        cases = list(filter(None, map(_prepare_for_quantizing, cases)))
    cases.sort(key=lambda case: case.name)
    if sample is not None:
        random.Random(0).shuffle(cases)
    return list(itertools.islice(filter(_passes_on_cpu, cases), sample))


def _prepare_for_quantizing(case: Case) -> Case | None:
    """Store a case's weights, axes and sizes in its model. None if it has no floats to quantize."""
    import onnx
    import onnx_ir as ir

    from qairt._graph.parameters import find_parameter_inputs

    proto = onnx.load_from_string(case.model)
    graph, stored = proto.graph, set(find_parameter_inputs(ir.from_proto(proto)))
    if any("quantizelinear" in n.op_type.lower() or "QLinear" in n.op_type for n in graph.node):
        return None
    for node in graph.node:
        stored |= {name for i, name in enumerate(node.input) if i in WEIGHTS.get(node.op_type, ())}
    for value in [value for value in graph.input if value.name in stored]:
        graph.initializer.append(onnx.numpy_helper.from_array(case.inputs[value.name], value.name))
        graph.input.remove(value)
    proto.ir_version = max(proto.ir_version, 4)  # Before that, initializers had to be inputs too.
    inputs = {name: array for name, array in case.inputs.items() if name not in stored}
    if all(array.dtype != np.float32 for array in inputs.values()):
        return None
    return Case(case.name, proto.SerializeToString(), inputs, case.expected, quantized=True)


def _is_plain(data: object) -> bool:
    is_array = isinstance(data, np.ndarray | np.generic)
    return is_array and data.dtype.kind in "fiub" and data.dtype.isbuiltin == 1


def _passes_on_cpu(case: Case) -> bool:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(case.model, _quiet(), ["CPUExecutionProvider"])
        return agrees(session.run(None, case.inputs), case.expected)
    except Exception:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
        return False


def _quiet() -> Any:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return options


def with_qairt(case: Case) -> Outcome:
    import onnx

    import qairt
    from qairt._core.errors import WorkerLostError

    try:
        proto = onnx.load_from_string(case.model)
        with _compile(case) if case.quantized else qairt.convert(proto) as model:
            result = model(case.inputs, backend="HTP", verify="off")
            outputs = [result[tensor.name] for tensor in model.output_tensors]
    except WorkerLostError as error:
        return Outcome(Verdict.KILLED, str(error))
    except Exception as error:  # noqa: BLE001 - Any other error is a finding too.
        is_refusal = isinstance(error, qairt.QairtError) and REFUSALS.search(str(error))
        return Outcome(Verdict.REFUSED if is_refusal else Verdict.OPAQUE, str(error))
    if not agrees(outputs, case.expected):
        return Outcome(Verdict.WRONG)
    if result.run.cpu_nodes or result.run.backend != "HTP":
        return Outcome(Verdict.PARTLY_CPU, ", ".join(result.run.cpu_nodes))
    # Compiling again takes time, and only a graph that gives an input back can be a copy.
    pairs = itertools.product(outputs, case.inputs.values())
    if any(agrees([output.ravel()], [given.ravel()]) for output, given in pairs):
        return _judge_work(_list_compiled_operators(case))
    return Outcome(Verdict.RIGHT)


def _compile(case: Case) -> Any:
    import onnx
    import onnx_ir as ir

    import qairt
    from qairt._graph.parameters import find_parameter_inputs

    proto = onnx.load_from_string(case.model)
    if case.quantized:
        recipe = qairt.CalibrationConfig(dataset=[case.inputs], act_precision=16)
        config = qairt.CompileConfig(backend="HTP", soc_details="chipset:QCS6490")
        return qairt.compile(qairt.convert(proto, calibration_config=recipe), config=config)
    constants = {name: case.inputs[name] for name in find_parameter_inputs(ir.from_proto(proto))}
    return qairt.compile(qairt.convert(proto, constant_inputs=constants), backend="HTP")


def _list_compiled_operators(case: Case) -> list[str]:
    """The operators of the compiled graph, as the manifest of a saved binary records them."""
    with _compile(case) as compiled, tempfile.TemporaryDirectory() as folder:
        compiled.save(Path(folder, "case.bin"), verify=False)
        (graph,) = json.loads(Path(folder, "case.bin.json").read_bytes())["graphs"]
    return [op_type for _, op_type, *_ in graph["source_map"]["graph"]]


def _judge_work(operators: Sequence[str]) -> Outcome:
    """The verdict on a right result, for which the NPU ran these operators."""
    from qairt._core.operator_traits import QUANTIZERS, RESHAPES

    # A quantizer is work only where it is the operator under test.
    work = set(operators) - QUANTIZERS or set(operators)
    verdict = Verdict.COPIES if work <= RESHAPES else Verdict.RIGHT
    return Outcome(verdict, " ".join(operators))


@functools.cache
def _stock_devices() -> list[Any]:
    import onnxruntime
    import onnxruntime_qnn

    name = "QNNExecutionProvider"
    # Qualcomm's libraries print their progress, and their own errors.
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
    onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]


def _quantize_with_stock(case: Case) -> bytes:
    """Quantize as ONNX Runtime's tools for its QNN provider do."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn

    samples = iter([case.inputs])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(samples, None)

    with tempfile.TemporaryDirectory() as folder:
        source, prepared, result = (Path(folder, f"{name}.onnx") for name in "abc")
        source.write_bytes(case.model)
        if qnn.qnn_preprocess_model(source, prepared):
            source = prepared
        types = quantization.QuantType
        config = qnn.get_qnn_qdq_config(
            source, Reader(), activation_type=types.QUInt16, weight_type=types.QUInt8
        )
        # Else it leaves in floats an operator that is alone and only moves data, such as MaxPool.
        config.extra_options["ForceQuantizeNoInputCheck"] = True
        quantization.quantize(source, result, config)
        return result.read_bytes()


def with_stock(case: Case) -> Outcome:
    import onnxruntime
    import onnxruntime_qnn

    options = _quiet()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(
        _stock_devices(),
        {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "soc_model": QCS6490 if case.quantized else SM8650,
            "offload_graph_io_quantization": "0",
        },
    )
    try:
        model = _quantize_with_stock(case) if case.quantized else case.model
        session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
        outputs = session.run(None, case.inputs)
    except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
        return Outcome(Verdict.OPAQUE, str(error))
    if not agrees(outputs, case.expected):
        return Outcome(Verdict.WRONG)
    parts = session.get_provider_graph_assignment_info()
    on_cpu = {"CPU" in part.ep_name for part in parts}
    if not on_cpu:
        return Outcome(Verdict.CONSTANT)
    if True not in on_cpu:
        return _judge_work([node.op_type for part in parts for node in part.get_nodes()])
    return Outcome(Verdict.PARTLY_CPU if False in on_cpu else Verdict.CPU)


SIDES: dict[str, Callable[[Case], Outcome]] = {"qairt": with_qairt, "stock": with_stock}


def outcomes(side: str, cases: Iterable[Case]) -> Iterator[Outcome]:
    """Runs the cases in another process, and starts a new one when a case kills it."""
    pending = list(cases)[::-1]
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                while pending:
                    yield process.submit(SIDES[side], pending.pop()).result()
            except BrokenProcessPool:
                yield Outcome(Verdict.KILLED)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="cases whose name matches")
    parser.add_argument("--sample", type=int, metavar="N", help="N cases, the same each time")
    parser.add_argument("--quantized", action="store_true", help="in w8a16, as QCS6490")
    parser.add_argument("--side", choices=SIDES, help="run only this side")
    parser.add_argument("--list", action="store_true", help="print each case that is not right")
    parser.add_argument("--write", type=Path, metavar="FILE", help="store qairt's verdicts")
    arguments = parser.parse_args()
    cases = collect(arguments.only, arguments.sample, arguments.quantized)
    if not cases:
        parser.error(f"no case matches {arguments.only!r}; names look like 'resize_upsample_sizes'")

    counts = {side: Counter[Verdict]() for side in ([arguments.side] if arguments.side else SIDES)}
    stored = []
    with tempfile.TemporaryDirectory(prefix="qairt-operators-") as cache:
        os.environ["QAIRT_CACHE_DIR"] = cache
        for side, count in counts.items():
            for case, (verdict, detail) in zip(cases, outcomes(side, cases), strict=True):
                count[verdict] += 1
                if side == "qairt":
                    stored.append(f"{case.name} {verdict.name}\n")
                is_fault = side == "qairt" and verdict not in ACCEPTABLE
                if is_fault or (arguments.list and verdict != Verdict.RIGHT):
                    print(side, case.name, verdict.name, *detail.split(), flush=True)

    if arguments.write:
        arguments.write.write_text("".join(stored))
    print(f"\n| {len(cases)} cases | {' | '.join(counts)} |\n|---|{'---:|' * len(counts)}")
    for verdict in Verdict:
        print(f"| {verdict.value} | {' | '.join(str(c[verdict]) for c in counts.values())} |")
    return int(any(verdict not in ACCEPTABLE for verdict in counts.get("qairt", ())))


if __name__ == "__main__":
    sys.exit(main())
