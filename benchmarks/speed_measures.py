"""One sample of one row of `speed.py`, in a process of its own: MEASURE ARGUMENT SIDE..."""

import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import platformdirs

Feed = dict[str, np.ndarray]

# The measures import only what their side needs, which keeps memory and start-up honest.
MODELS = Path(os.environ.get("QAIRT_TEST_DATA") or platformdirs.user_cache_dir("open-qairt-tests"))
SYMBOLS = {"minilm": [("batch_size", 1), ("sequence_length", 32)]}
INPUT_COUNTS = {"minilm": 100, "resnet18": 40, "magika": 150, "silero_vad": 6000}


def path_of(model: str) -> str:
    path = MODELS / f"{model}.onnx"
    if not path.exists():
        from tests.support import graphs, real_models

        tiny = graphs.parse("tiny (float[1,8] x) => (float[1,8] y) { y = Relu(x) }")
        real_models.kept("tiny.onnx", tiny.SerializeToString) if model == "tiny" else getattr(
            real_models, model
        )()
    return str(path)


def feeds_of(model: str, count: int) -> list[Feed]:
    chance = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return chance.standard_normal(shape, np.float32)

    def feed() -> Feed:
        if model == "minilm":
            ids = chance.integers(1000, 20_000, (1, 32))
            return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        if model == "magika":
            return {"bytes": chance.integers(0, 256, (1, 2048), np.int32)}
        if model == "silero_vad":
            return {"input": normal(1, 576), "state": normal(2, 1, 128), "sr": np.array(16000)}
        return {"x": normal(1, 8)} if model == "tiny" else {"image": normal(1, 3, 224, 224)}

    return [feed() for _ in range(count)]


def stock_opener(backend: str, entries: dict[str, str] | None = None) -> Callable[[str], object]:
    """Imports now, and gives a function that opens a model with default settings."""
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    def on_htp(model: str) -> object:
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        settings = ort.SessionOptions()
        for symbol in SYMBOLS.get(model, ()):
            settings.add_free_dimension_override_by_name(*symbol)
        for entry in {"session.disable_cpu_ep_fallback": "1", **(entries or {})}.items():
            settings.add_session_config_entry(*entry)
        devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
        options = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "57"}
        settings.add_provider_for_devices(devices, options | {"offload_graph_io_quantization": "0"})
        return ort.InferenceSession(path_of(model), settings)

    return on_htp if backend == "HTP" else lambda model: ort.InferenceSession(path_of(model))


def our_opener(backend: str, load: bool = True, verify: str = "off") -> Callable[[str], object]:
    from qairt import CompileConfig, compile, convert

    def opened(model: str) -> object:
        fields = {"define_symbol": SYMBOLS[model]} if model in SYMBOLS else {}
        ready = convert(path_of(model), **fields)
        if backend == "HTP":
            ready = compile(
                ready, config=CompileConfig(backend="HTP", soc_details="chipset:SM8650")
            )
        if load:
            ready.initialize(verify=verify)
        return ready

    return opened


def opener(side: str, backend: str) -> Callable[[str], object]:
    return our_opener(backend) if side == "ours" else stock_opener(backend)


def caller(side: str, backend: str, model: str) -> Callable[[], object]:
    opened, (feed,) = opener(side, backend)(model), feeds_of(model, 1)
    return (lambda: opened(feed)) if side == "ours" else (lambda: opened.run(None, feed))


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def alternating(actions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median time of each, from bursts that take turns."""
    once = max(seconds_of(action) for action in [*actions.values()] for _ in [action()])
    burst, turns = (1, 3) if once > 0.3 else (min(max(int(0.1 / once), 5), 1000), 10)
    times: dict[str, list[float]] = {side: [] for side in actions}
    for _ in range(turns):
        for side, action in actions.items():
            # The other side's threads spin for a while after its last call.
            time.sleep(0.1)
            times[side] += [seconds_of(action) for _ in range(burst)]
    return {side: statistics.median(each) for side, each in times.items()}


def cpu_call(model: str, *sides: str) -> dict[str, float]:
    return alternating({side: caller(side, "CPU", model) for side in sides})


def htp_call(model: str, *sides: str) -> dict[str, float]:
    return alternating({side: caller(side, "HTP", model) for side in sides})


def verified_call(model: str, *sides: str) -> dict[str, float]:
    """With the default, under which the CPU checks each of the emulator's results."""
    ours, (feed,) = our_opener("HTP", verify="auto")(model), feeds_of(model, 1)
    calls = {"ours": lambda: ours(feed), "stock": caller("stock", "HTP", model)}
    return alternating({side: calls[side] for side in sides})


def _throughput(backend: str, model: str, count: int, sides: Sequence[str]) -> dict[str, float]:
    feeds = feeds_of(model, count)

    def over_all(side: str) -> Callable[[], object]:
        opened = opener(side, backend)(model)
        if side == "stock":
            return lambda: [opened.run(None, feed) for feed in feeds]
        if len(sides) == 1:
            # The run that fills the cache is long enough for the streams to be chosen.
            list(opened.map(feeds * 5))
        return lambda: list(opened.map(feeds))

    actions = {side: over_all(side) for side in sides}
    if len(sides) == 1:
        return {}
    return {side: seconds / count for side, seconds in alternating(actions).items()}


def cpu_throughput(model: str, *sides: str) -> dict[str, float]:
    return _throughput("CPU", model, INPUT_COUNTS[model], sides)


def htp_throughput(model: str, *sides: str) -> dict[str, float]:
    return _throughput("HTP", model, 4, sides)


def quantizing(direction: str, *sides: str) -> dict[str, float]:
    """The peer here is the plain numpy expression."""
    from qairt._core.fixed_point import dequantize, quantize
    from qairt._core.tensors import Quantization

    scale, offset = np.float32(0.03), -128
    encoding = Quantization(float(scale), offset, np.dtype(np.uint8))
    real = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    stored = quantize(real, encoding)
    actions = {
        ("quantize", "ours"): lambda: quantize(real, encoding),
        ("quantize", "stock"): lambda: np.clip(np.rint(real / scale) - offset, 0, 255).astype("u1"),
        ("dequantize", "ours"): lambda: dequantize(stored, encoding),
        ("dequantize", "stock"): lambda: (stored.astype(np.float32) + offset) * scale,
    }
    return alternating({side: actions[direction, side] for side in sides})


def _seconds_to_open(open_model: Callable[[str], object], model: str) -> float:
    kept = []  # Freeing the model is no part of the time.
    return seconds_of(lambda: kept.append(open_model(model)))


def ready_warm(model: str, side: str) -> dict[str, float]:
    return {side: _seconds_to_open(opener(side, "HTP"), model)}


def ready_with_imports(model: str, side: str) -> dict[str, float]:
    return {side: _seconds_to_open(lambda model: opener(side, "HTP")(model), model)}


def compiled_cold(model: str, side: str) -> dict[str, float]:
    if side == "stock":
        return ready_warm(model, side)
    for module in ("filelock", "qairt._compiler.lower.lowering", "qairt._compiler.convert.steps"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as os.environ["QAIRT_CACHE_DIR"]:
        return {side: _seconds_to_open(our_opener("HTP", load=False), model)}


def starting(what: str, side: str) -> dict[str, float]:
    """The peer here is `import numpy, pydantic`."""
    ours = ["-c", "import qairt"] if what == "import" else ["-m", "qairt", "--help"]
    command = [sys.executable, *(ours if side == "ours" else ["-c", "import numpy, pydantic"])]
    return alternating({side: lambda: subprocess.run(command, check=True, capture_output=True)})


def peak_bytes() -> int:
    """The peaks of this process and of its workers, added up. Linux only."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in ["self", *children]]
    return sum(int(status.split("VmHWM:")[1].split()[0]) << 10 for status in statuses)


def peak_memory(model: str, side: str) -> dict[str, float]:
    """Each side loads the model as it has compiled it before, and runs it twice."""
    ours, stock = (Path(os.environ["QAIRT_CACHE_DIR"], model + end) for end in (".bin", ".onnx"))
    if not ours.exists():
        our_opener("HTP")(model).save(ours)
        stock_opener("HTP", {"ep.context_enable": "1", "ep.context_file_path": str(stock)})(model)
    if side == "ours":
        import qairt

        call = functools.partial(qairt.load(ours), verify="off")
    else:
        call = functools.partial(stock_opener("HTP")(str(stock.with_suffix(""))).run, None)
    for feed in feeds_of(model, 2):
        call(feed)
    return {side: peak_bytes()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
