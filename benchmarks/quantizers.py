"""The accuracy of our quantizer beside ONNX Runtime's and AIMET's, on the emulator as SA8775.

    python -m benchmarks.quantizers [--only TEXT ...] [--slow N]

Each peer tries several recipes, and is given the one that is best on the test data itself. Its
file is then compiled by qairt, so that all sides have the same compiler and the same repairs.
* marks a result for which some nodes had to run on the CPU.
"""

import argparse
import functools
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, version_converter

import qairt
from benchmarks import npu_stock as stock
from tests.quantization import real_data
from tests.support import real_models
from tests.support.graphs import sqnr_db

CHIP = qairt.CompileConfig(backend="HTP", soc_details="SA8775", allow_cpu_fallback=True)
# Sequential MSE takes minutes, and longer with every sample.
SAMPLES_FOR_WEIGHTS = 16


def list_pictures(name, counts=(64, 16)):
    names = real_data.CALIBRATION_PHOTOGRAPHS, real_data.HELD_OUT_PHOTOGRAPHS
    return [[{name: x} for x in real_data.crops(*each)] for each in zip(names, counts, strict=True)]


def list_sentences():
    texts = real_data.CALIBRATION_SENTENCES, real_data.HELD_OUT_SENTENCES
    return [real_data.sentences(each) for each in texts]


PICTURES = functools.partial(list_pictures, "image")
ROWS = {
    "MobileNetV2 w8a8": (real_models.mobilenet_v2, PICTURES),
    "MiniLM w8a16": (real_models.minilm, list_sentences),
    "MiniLM w8a8": (real_models.minilm, list_sentences),
    "ResNet-18 w8a8": (real_models.resnet18, PICTURES),
    "ResNet-18 w4a8": (real_models.resnet18, PICTURES),
    "ResNet-50 w8a8": (real_models.resnet50, lambda: list_pictures("image", (32, 8))),
    "DINOv2-small w8a16": (
        real_models.dinov2_small,
        lambda: list_pictures("pixel_values", (16, 4)),
    ),
}


def fold_constants(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def prepare_for_peers(model):
    """Do what their users must do by hand: raise the opset, and tame the constant of a mask."""
    model = version_converter.convert_version(model, 21)
    if any(node.op_type == "Resize" for node in model.graph.node):
        model = fold_constants(model)  # AIMET would round the scales of a constant's Resize.
    constants = (a.t for node in model.graph.node for a in node.attribute if a.name == "value")
    for tensor in (*constants, *model.graph.initializer):
        if (values := numpy_helper.to_array(tensor)).dtype == np.float32 and values.size == 1:
            tamed = np.where(values < -1e30, np.float32(-100), values)
            tensor.CopyFrom(numpy_helper.from_array(tamed, tensor.name))
    return model


def quantize_by_aimet(path, samples, weights, activations, recipe, destination):
    import aimet_onnx
    from aimet_onnx.batch_norm_fold import fold_all_batch_norms_to_weight
    from aimet_onnx.cross_layer_equalization import equalize_model

    model, few = onnx.load(path), samples[:SAMPLES_FOR_WEIGHTS]
    (equalize_model if recipe == "CLE" else fold_all_batch_norms_to_weight)(model)
    simulation = aimet_onnx.QuantizationSimModel(
        model,
        param_type=f"int{weights}",
        activation_type=f"int{activations}",
        quant_scheme="tf_enhanced" if "enhanced" in recipe else "min_max",
        dummy_input=samples[0],
        config_file="htp_v73",
    )
    if "SeqMSE" in recipe:
        # It traces the model on random inputs, which must be indices that the model has.
        with mock.patch("numpy.random.randn", lambda *shape: np.zeros(shape)):
            aimet_onnx.apply_seq_mse(simulation, few)
    if "AdaRound" in recipe:
        aimet_onnx.apply_adaround(simulation, samples, int(recipe.split()[-1]))
    simulation.compute_encodings(samples)
    onnx.save(simulation.to_onnx_qdq(), destination)


class Row:
    """One model at one precision, with its data."""

    def __init__(self, name, folder):
        fetch, list_data = ROWS[name]
        self.calibration, self.test = list_data()
        self.weights, self.activations = map(int, name.split(" w")[1].split("a"))
        self.path, self.file = str(Path(folder, "float.onnx")), str(Path(folder, "peer.onnx"))
        symbols = real_models.MINILM_SYMBOLS if "MiniLM" in name else ()
        stock.call_apart(stock.prepare, fetch(), symbols, [], None, self.path)
        onnx.save(prepare_for_peers(onnx.load(self.path)), self.path)
        self.expected = self.run(qairt.convert(self.path))

    def run(self, model):
        """Give the first output for each test sample. Of sentences, that is their embedding."""
        with model:
            outputs = [next(iter(model(x, verify="off")))[1] for x in self.test]
        if "attention_mask" not in self.test[0]:
            return np.array(outputs)
        return np.array(list(map(real_data.embedding, outputs, self.test)))

    def describe(self, model):
        compiled = qairt.compile(model, config=CHIP)
        found = self.run(compiled)
        figure = f"{sqnr_db(self.expected, found):.1f}"
        if "attention_mask" in self.test[0]:
            figure += f" ({(self.expected * found).sum(1).mean():.4f})"
        figure += "*" * any(stage.kind == "host" for stage in compiled.stages)
        return figure, qairt.estimate(compiled).latency

    def quantize(self, algorithms):
        config = qairt.CalibrationConfig(
            dataset=self.calibration,
            weights_precision=self.weights,
            act_precision=self.activations,
            algorithms=algorithms,
        )
        return qairt.convert(self.path, calibration_config=config)

    def pick_best(self, recipes, write):
        """Describe the peer's recipe that does best on the CPU, of those that it can carry out."""
        found = {}
        for recipe in recipes:
            try:
                write(recipe)
                model = qairt.convert(self.file)
                found[recipe] = sqnr_db(self.expected, self.run(model)), model
            except Exception as error:  # noqa: BLE001  A peer may fail in any way.
                print(f"{recipe} failed: {error!r:.400}", file=sys.stderr)
        best = max(found, key=lambda recipe: found[recipe][0])
        return f"{self.describe(found[best][1])[0]}, {best}"

    def try_onnx_runtime(self):
        given = self.path, (), self.calibration, self.activations, self.file, self.weights
        # Its histograms keep every activation in memory, and at 16 bits they only clip.
        recipes = ["MinMax", "Percentile"] if self.activations == 8 else ["MinMax"]
        return self.pick_best(recipes, lambda r: stock.call_apart(stock.prepare, *given, r))

    def try_aimet(self, iterations):
        given = self.path, self.calibration, self.weights, self.activations
        recipes = ["min-max", "enhanced"] + ["CLE"] * ("image" in self.test[0])
        recipes += ["SeqMSE"] * (self.weights == 4 or iterations is not None)
        recipes += [f"AdaRound {iterations}"] * bool(iterations)
        return self.pick_best(
            recipes, lambda r: stock.call_apart(quantize_by_aimet, *given, r, self.file)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows with such a text: MiniLM")
    parser.add_argument(
        "--slow", type=int, metavar="N", help="also SeqMSE at 8 bits, and N iterations of AdaRound"
    )
    arguments = parser.parse_args()
    print("| Model | ONNX Runtime | AIMET | Plain | Auto | Kept | Estimate, us: plain, auto |")
    print("|---|---|---|---:|---:|---|---:|")
    for name in (name for name in ROWS if any(text in name for text in arguments.only)):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["QAIRT_CACHE_DIR"] = str(Path(folder, "cache"))
            row = Row(name, folder)
            peers = row.try_onnx_runtime(), row.try_aimet(arguments.slow)
            plain, auto = row.quantize([]), row.quantize("auto")
            figures, seconds = zip(*map(row.describe, (plain, auto)), strict=True)
            kept = (each["name"] for each in auto.quantization_report["algorithms"] if each["kept"])
            times = ", ".join(f"{each * 1e6:,.0f}" for each in seconds)
            cells = name, *peers, *figures, ", ".join(kept), times
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
