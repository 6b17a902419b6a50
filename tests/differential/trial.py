"""Runs a graph on the NPU, under caps on time and memory, and judges the result by the CPU's."""

import contextlib
import multiprocessing
import re
import time
import traceback
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import psutil

import qairt
from qairt._core.errors import ExecutionError
from tests.differential.graphs import assemble, evaluate, fits_fp16, generate, open_session
from tests.differential.quantized import judge_quantized

PRECISIONS = ("float", "w8a8", "w8a16")
VERDICTS = ("right", "refused", "wrong", "crashed", "hung")
_MOST_SECONDS = 60
_MOST_BYTES = 3 << 30
# Errors that are raised on purpose, but that tell of a fault and not of a limit.
_CRASH = re.compile(r"was killed by|exited with status|crashed|QNN error|bug in open-qairt")

# An error is excused up to this many times that of rounding, or up to what verification passes:
# 30 dB, with no element off by more than 5% of the peak.
_MARGIN = 8
_RMS_SHARE, _PEAK_SHARE = 10 ** (-30 / 20), 0.05
_FP16_STEP = 2.0**-24
# One rounding may be lucky, so tensors are also rounded on grids stretched by these factors.
_GRIDS = (1, 1.09, 1.21, 1.33, 1.47, 1.61, 1.77, 1.91)
# In no units does fp16 hold an element this far under its tensor's peak.
_SMALLEST_SHARE = 2.0**-36
_EXACT_OPERANDS = {("Pow", 1), ("Resize", 2)}


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


class Trials:
    """Judges graphs in a child process, which is replaced when it dies or passes a cap."""

    def __init__(self, seconds=_MOST_SECONDS, memory=_MOST_BYTES):
        self._seconds, self._memory = seconds, memory
        self._child = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def run_seed(self, seed, precision="float"):
        return self.run(*generate(seed, fit_fp16=precision == "float"), precision)

    def run(self, model, inputs, precision="float"):
        if self._child is None:
            self._start()
        self._pipe.send((model.SerializeToString(), inputs, precision))
        deadline = time.monotonic() + self._seconds
        while not self._pipe.poll(0.5):
            if time.monotonic() > deadline:
                return self._give_up("hung", f"No result in {self._seconds} s.")
            if self._measure_memory() > self._memory:
                return self._give_up("hung", f"It grew past {self._memory >> 20} MB.")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._child.join()
            return self._give_up("crashed", f"The host exited with {self._child.exitcode}.")

    def shrink(self, model, inputs, precision="float"):
        """A part of the graph, as small as can be found, that gets the same verdict."""
        verdict = self.run(model, inputs, precision).verdict
        while True:
            for part in _list_parts(model, inputs, fit_fp16=precision == "float"):
                if self.run(*part, precision).verdict == verdict:
                    model, inputs = part
                    break
            else:
                return model, inputs

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._child.start()
        theirs.close()

    def _measure_memory(self):
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(self._child.pid)
            return sum(each.memory_info().rss for each in [child, *child.children(recursive=True)])
        return 0

    def _give_up(self, verdict, detail):
        self._stop()
        return Outcome(verdict, detail)

    def _stop(self):
        """The child's workers end with it."""
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None


def _serve(pipe):
    warnings.simplefilter("ignore")
    with contextlib.suppress(EOFError):
        while True:
            data, inputs, precision = pipe.recv()
            pipe.send(judge(onnx.load_from_string(data), inputs, precision))


def judge(model, inputs, precision="float"):
    """The outcome for one graph, in this process and with no caps."""
    try:
        if precision == "float":
            fault = judge_float(model, inputs)
        else:
            fault = judge_quantized(model, inputs, precision)
    except qairt.QairtError as error:
        crashed = isinstance(error, ExecutionError) or _CRASH.search(str(error))
        return Outcome("crashed" if crashed else "refused", str(error))
    except Exception:  # noqa: BLE001
        return Outcome("crashed", traceback.format_exc())
    return Outcome("wrong", fault) if fault else Outcome("right")


def judge_float(model, inputs):
    """What is wrong with the NPU's result, or None."""
    with qairt.convert(model, samples=[inputs]) as converted:
        result = converted(inputs, backend="HTP", verify="off")
    return find_float_fault(model, inputs, result)


def find_float_fault(model, inputs, result):
    """How `result` is further from the CPU's than 11 significant bits explain, or None."""
    rounded = _run_rounded(model, inputs)
    for index, (name, expected) in enumerate(evaluate(model, inputs).items()):
        actual = result[name]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            found, wanted = (f"{each.dtype}{list(each.shape)}" for each in (actual, expected))
            return f"{name!r} is {found}, not {wanted}."
        exact = expected.astype(np.float64)
        for measure, share in ((_measure_rms, _RMS_SHARE), (_measure_peak, _PEAK_SHARE)):
            error, size = measure(actual - exact), measure(exact)
            explained = max(measure(run[index] - exact) for run in rounded)
            if error > max(_MARGIN * explained, share * size, _FP16_STEP) or np.isnan(actual).any():
                return (
                    f"{name!r} is off by {error:.3g} in {size:.3g}, "
                    f"and rounding explains {explained:.3g}."
                )
    return None


def _measure_rms(values):
    return np.sqrt(np.mean(np.nan_to_num(values, nan=np.inf, posinf=np.inf) ** 2))


def _measure_peak(values):
    return np.abs(np.nan_to_num(values, nan=np.inf, posinf=np.inf)).max()


def _run_rounded(model, inputs):
    """The outputs for each grid, with every float tensor rounded to 11 bits in its best units."""
    values = trace(model, inputs)
    values |= {"grid": np.float32(1), "splitter": np.float32(2**13 + 1), "zero": np.float32(0)}
    constants = {each.name for each in model.graph.initializer}
    nodes, rng = [], np.random.default_rng(0)

    def round_tensor(name, position=0):
        if not name or values[name].dtype != np.float32:
            return name
        use = position if name in constants else 0
        own, least, grid, x, big, rest, high, near, size, lost, rounded = (
            f"{name}/{use}/{step}" for step in range(11)
        )
        if own not in values:
            # Kernels round in ways of their own, so each element and use of a constant has a grid.
            values[own] = rng.uniform(1, 2, values[name].shape).astype(np.float32)
            values[least] = np.float32(_measure_peak(values[name]) * _SMALLEST_SHARE)
            # Veltkamp's splitting: big - (big - x) is x without its 13 lowest bits.
            nodes.extend(
                onnx.helper.make_node(op_type, operands, [output])
                for op_type, *operands, output in (
                    ("Pow", "grid", own, grid),
                    ("Mul", name, grid, x),
                    ("Mul", x, "splitter", big),
                    ("Sub", big, x, rest),
                    ("Sub", big, rest, high),
                    ("Div", high, grid, near),
                    ("Abs", name, size),
                    ("Less", size, least, lost),
                    ("Where", lost, "zero", near, rounded),
                )
            )
        return rounded

    for source in model.graph.node:
        node = onnx.NodeProto.FromString(source.SerializeToString())
        for index, name in enumerate(source.input):
            if (node.op_type, index) not in _EXACT_OPERANDS:
                node.input[index] = round_tensor(name, index)
        nodes += _spell_out(node, values[source.output[0]].shape)
    outputs = [round_tensor(output.name) for output in model.graph.output]
    session = open_session(assemble("rounded", nodes, values, [*inputs, "grid"], outputs))
    return [session.run(None, inputs | {"grid": np.array(grid, np.float32)}) for grid in _GRIDS]


def _spell_out(node, shape):
    """A node without the errors of the CPU's own kernel, which can be all of a small result."""
    x, y, make = node.input[0], node.output[0], onnx.helper.make_node
    if node.op_type == "Sigmoid":
        names = [x, f"{y}/negated", f"{y}/softplus", f"{y}/log", y]
        steps = enumerate(("Neg", "Softplus", "Neg", "Exp"))
        return [make(op_type, [names[index]], [names[index + 1]]) for index, op_type in steps]
    if node.op_type == "InstanceNormalization" and max(shape[2:]) == 1:
        node.input[0] = f"{y}/centred"
        return [make("Sub", [x, x], [node.input[0]]), node]
    return [node]


def trace(model, inputs):
    """The value of every tensor on the CPU, constants and inputs among them."""
    values = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    made = [name for node in model.graph.node for name in node.output]
    exposed = assemble("traced", model.graph.node, values | inputs, inputs, made)
    return values | inputs | evaluate(exposed, inputs)


def _list_parts(model, inputs, fit_fp16):
    """Smaller graphs: what leads to one tensor, and what is left if one tensor is an input."""
    values = trace(model, inputs)
    outputs = [output.name for output in model.graph.output]
    made = [name for node in model.graph.node for name in node.output]
    edges = [name for name in made if not fit_fp16 or fits_fp16(values[name])]
    choices = [([name], []) for name in edges if [name] != outputs]
    choices += [
        (outputs, [name])
        for name in reversed(edges)
        if name not in outputs and values[name].dtype == np.float32
    ]
    for ends, starts in choices:
        needed, nodes = set(ends), []
        for node in reversed(model.graph.node):
            if needed.intersection(node.output).difference(starts):
                nodes.insert(0, node)
                needed.update(node.input)
        if not any(name in starts for node in nodes for name in node.output):
            fed = {name: values[name] for name in [*inputs, *starts] if name in needed}
            yield assemble(model.graph.name, nodes, values, fed, ends), fed


def describe(model, inputs):
    """The nodes, one a line, with the shape and the range of each tensor."""
    values = trace(model, inputs)

    def show(name):
        array = values.get(name)
        if array is None:
            return "''"
        if array.size <= 8 and name not in made:
            listed = " ".join(f"{number:.4g}" for number in array.ravel())
            return f"{name}{list(array.shape)}={{{listed}}}"
        return f"{name}{list(array.shape)}={array.min():.3g}..{array.max():.3g}"

    made, lines = set(), []
    for node in model.graph.node:
        made.update(node.output)
        settings = [f"{a.name}={onnx.helper.get_attribute_value(a)}" for a in node.attribute]
        operands = [name if name in made else show(name) for name in node.input]
        results = ", ".join(map(show, node.output))
        lines.append(f"{results} <- {node.op_type}({', '.join(operands + settings)})")
    return "\n".join([*lines, "outputs: " + ", ".join(each.name for each in model.graph.output)])
