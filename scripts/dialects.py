"""MiniLM in each dialect, on the NPU against the same file on stock ONNX Runtime's CPU.

    python -m scripts.dialects [FORM ...]

It fails unless every form runs wholly on the NPU, is verified, and reaches a cosine of 0.99 on each
sentence. A single word is only shown: there a dynamically quantized file's own rounding is larger.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer

import qairt
from tests.dialects.files import optimize
from tests.quantization import real_data
from tests.support import real_models
from tests.support.graphs import on_cpu

SENTENCES = real_data.HELD_OUT_SENTENCES[:3]
ONE_WORD = "Hello"
LEAST_COSINE = 0.99


def make_half(path):
    model = onnx.load(real_models.minilm())
    onnx.save(float16.convert_float_to_float16(model, keep_io_types=True), path)


def make_4_bit(path):
    # For its 4-bit tables, the quantizer raises the opset without converting any node.
    model = onnx.version_converter.convert_version(onnx.load(real_models.minilm()), 21)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def make_optimized(path, is_half=False):
    fused = optimizer.optimize_model(str(real_models.minilm()), "bert", 12, 384, opt_level=0)
    if is_half:
        fused.convert_float_to_float16(keep_io_types=False)
    fused.save_model_to_file(str(path))


def make_optimized_dynamic(path):
    make_optimized(fused := path.with_suffix(".fused.onnx"))
    floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(fused, path, reduce_range=True, extra_options=floats)


FORMS = {
    "float32": lambda path: path.write_bytes(real_models.minilm().read_bytes()),
    "published-int8": lambda path: path.write_bytes(real_models.minilm_quantized().read_bytes()),
    "float16": make_half,
    "4-bit": make_4_bit,
    "saved-by-a-session": lambda path: onnx.save(
        optimize(onnx.load(real_models.minilm()), path.parent), path
    ),
    "optimized": make_optimized,
    "optimized-float16": lambda path: make_optimized(path, is_half=True),
    "optimized-int8": make_optimized_dynamic,
}


def embed(outputs, inputs):
    """The unit vector of a sentence: the mean of its tokens' states."""
    total = inputs["attention_mask"][0] @ outputs["last_hidden_state"][0].astype(np.float64)
    return total / np.linalg.norm(total)


def measure(path):
    """Give the lowest cosine of the sentences, that of one word, and the bytes of the binary."""
    model = qairt.convert(path, define_symbol=real_models.MINILM_SYMBOLS)
    cosines = []
    with qairt.compile(model) as compiled:
        for sentence in (*SENTENCES, ONE_WORD):
            tokens = real_models.minilm_inputs(sentence)
            inputs = {t.name: tokens[t.name].astype(t.dtype) for t in model.input_tensors}
            result = compiled(inputs, verify="always")
            assert result.run.verified.status == "passed", result.run.verified
            cosines.append(embed(result, inputs) @ embed(on_cpu(path, inputs), inputs))
        compiled.save(binary := path.with_suffix(".bin"))
    return min(cosines[:-1]), cosines[-1], binary.stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=", ".join(FORMS))
    logging.disable(logging.WARNING)
    print("| Form | File, MB | Binary, MB | Sentences | One word |\n|---|---:|---:|---:|---:|")
    cosines = []
    for form in parser.parse_args().forms or FORMS:
        with tempfile.TemporaryDirectory() as folder:
            FORMS[form](path := Path(folder, f"{form}.onnx"))
            cosine, word, size = measure(path)
            megabytes = f"{path.stat().st_size / 1e6:.1f} | {size / 1e6:.1f}"
        print(f"| {form} | {megabytes} | {cosine:.4f} | {word:.4f} |", flush=True)
        cosines.append(cosine)
    return 0 if min(cosines) >= LEAST_COSINE else 1


if __name__ == "__main__":
    sys.exit(main())
