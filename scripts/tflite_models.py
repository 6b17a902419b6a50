"""Run MediaPipe's TFLite models on the NPU, as they are and quantized, beside LiteRT.

    python -m scripts.tflite_models [TEXT]

The exit status is 1 unless each model without custom operators runs wholly on the NPU, at 30 dB as
it is, and within 2 dB of LiteRT once quantized. TEXT is how their names start.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import qairt
from tests.frontends.tflite_files import on_litert, open_interpreter, quantize
from tests.support import real_models
from tests.support.graphs import sqnr_db

CALIBRATION = ("astronaut", "coffee", "chelsea", "rocket", "camera", "immunohistochemistry")
RECIPES = ("static_wi8_ai8", "dynamic_wi8_afp32")


def list_samples(path):
    (tensor,) = open_interpreter(path).get_input_details()
    shape = tuple(map(int, tensor["shape"]))
    pictures = [real_models.mediapipe_picture(name, shape) for name in CALIBRATION]
    return [{tensor["name"]: picture} for picture in pictures]


def run(path, samples):
    """Each output's real numbers on LiteRT and on the NPU, and a mark if verification failed."""
    interpreter = open_interpreter(path)
    (taken,), given = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = taken["quantization"]
    theirs, ours, mark = [], [], ""
    with qairt.compile(qairt.convert(path)) as compiled:
        for (x,) in (sample.values() for sample in samples):
            if scale:
                limits = np.iinfo(taken["dtype"])
                x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max)
            inputs = {taken["name"]: x.astype(taken["dtype"])}
            try:
                outputs = compiled(inputs)
            except qairt.AccuracyError as error:
                print(f"{path.stem}: {error}", file=sys.stderr)
                outputs, mark = error.result, " (AccuracyError)"
            for rows, result in ((theirs, on_litert(path, inputs)), (ours, outputs)):
                rows.append([to_real(result[each["name"]], each) for each in given])
    sides = ([np.stack(output) for output in zip(*rows, strict=True)] for rows in (theirs, ours))
    return *sides, mark


def to_real(array, details):
    scale, zero_point = details["quantization"]
    return (array.astype(np.float32) - zero_point) * scale if scale else array


def measure(path, folder):
    """The cells of one model, and whether it meets the marks."""
    samples = list_samples(path)
    # A person, and the same picture mirrored, which is not among the calibration data.
    tests = [samples[0], {name: x[:, :, ::-1].copy() for name, x in samples[0].items()}]
    exact, ours, mark = run(path, tests)
    worst = min(map(sqnr_db, exact, ours))
    cells, is_good = [f"{worst:.1f}{mark}"], worst >= 30 and not mark
    for recipe in RECIPES:
        *results, mark = run(quantize(path, recipe, samples, folder / path.name), tests)
        whole = [np.concatenate([y.ravel() for y in side]) for side in (exact, *results)]
        on_cpu, on_npu = (sqnr_db(whole[0], side) for side in whole[1:])
        cells.append(f"{on_npu:.1f}, {on_cpu:.1f}{mark}")
        is_good &= on_npu >= on_cpu - 2
    return cells, is_good


def main(text=""):
    warnings.filterwarnings("ignore", ".*preserve_all_tensors")
    print("| Model | Float | Full integer: NPU, LiteRT | Dynamic range: NPU, LiteRT |")
    print("|---|---|---|---|")
    failures = 0
    for path in sorted(real_models.mediapipe().glob(f"{text}*.tflite")):
        try:
            qairt.convert(path)
            with tempfile.TemporaryDirectory() as folder:
                cells, is_good = measure(path, Path(folder))
        except qairt.QairtError as error:
            cells, is_good = [str(error), "", ""], "the custom" in str(error)
        failures += not is_good
        print("|", " | ".join([path.stem, *cells]), "|", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
