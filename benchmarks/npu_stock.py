"""Stock ONNX Runtime with its QNN provider and its own quantizer. Each call gets a process."""

import csv
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PROVIDER = "QNNExecutionProvider"
BEST_OPTIONS = {"htp_graph_finalization_optimization_mode": "3"}


def call_apart(function, *arguments):
    """Qualcomm's libraries keep their chip for the life of a process, and print as they work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as pool:
        return pool.submit(function, *arguments).result()


def _silence():
    with Path(os.devnull).open("w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)


def prepare(path, symbols, samples, activation_bits, destination, weight_bits=8, method="MinMax"):
    """Write a model with fixed shapes; quantized, if there are `activation_bits`."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn
    from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

    model = onnx.load(path)
    for symbol, size in symbols:
        make_dim_param_fixed(model.graph, symbol, size)
    onnx.save(model, destination)
    if not activation_bits:
        return
    remaining = iter(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    if not qnn.qnn_preprocess_model(destination, destination, fuse_layernorm=True):
        # It writes the file only after a change of its own, so batch norms are not folded yet.
        quantization.quant_pre_process(destination, destination, skip_symbolic_shape=True)
    types = quantization.QuantType
    activations = types.QUInt16 if activation_bits == 16 else types.QUInt8
    config = qnn.get_qnn_qdq_config(
        destination,
        Reader(),
        activation_type=activations,
        weight_type=types.QInt8 if weight_bits == 8 else types.QInt4,
        calibrate_method=quantization.CalibrationMethod[method],
        per_channel=True,
    )
    quantization.quantize(destination, destination, config)


def estimate(path, soc_model, options, inputs=None):
    """Give the seconds, whether they leave nodes out, and the first output for `inputs`."""
    import onnxruntime
    import onnxruntime_qnn

    onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.csv")
        options = options | {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "soc_model": str(soc_model),
            "offload_graph_io_quantization": "0",
            "profiling_level": "basic",
            "profiling_file_path": str(profile),
        }
        settings.add_provider_for_devices(devices, options)
        session = onnxruntime.InferenceSession(path, settings, enable_fallback=False)
        with profile.open(newline="") as file:
            rows = [(row["Event Identifier"], row["Time"]) for row in csv.DictReader(file)]
        output = inputs and session.run(None, inputs)[0]
    seconds = (
        sum(int(n) for name, n in rows if name == "Simulated (Accelerator exec time us)") / 1e6
    )
    is_untimed = any(int(n) for name, n in rows if name.startswith("Missing Ops"))
    on_cpu = any("CPU" in part.ep_name for part in session.get_provider_graph_assignment_info())
    return seconds, is_untimed or on_cpu, output
