"""Run two real models that need the host for a part, from their saved files, beside the CPU.

    python scripts/stages_export.py build/detr.onnx
    python -m scripts.stages build/detr.onnx

The exit status is 1 unless each has over 90% of its multiply-adds on the NPU and is verified.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import qairt
from tests.support import real_models
from tests.support.graphs import on_cpu, sqnr_db

PIPER = {"repo_id": "rhasspy/piper-voices", "revision": "787e2bde51f316fdd6727dbe37b765f37c766413"}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
HELLO_WORLD = "həlˈoʊ wˈɜːld."  # noqa: RUF001 - the phonetic alphabet.


def piper():
    """The voice, and a sentence with both noise scales at zero."""
    config = json.loads(Path(hf_hub_download(filename=f"{VOICE}.json", **PIPER)).read_bytes())
    ids = config["phoneme_id_map"]
    tokens = [i for sign in f"^{HELLO_WORLD}" for i in (*ids[sign], *ids["_"])] + ids["$"]
    inputs = {
        "input": np.int64([tokens]),
        "input_lengths": np.int64([len(tokens)]),
        "scales": np.float32([0, 1, 0]),
    }
    return hf_hub_download(filename=VOICE, **PIPER), inputs


def run(path, inputs):
    shapes = [{"name": name, "shape": array.shape} for name, array in inputs.items()]
    model = qairt.convert(path, input_tensor_config=shapes, samples=inputs)
    config = qairt.CompileConfig(backend="HTP", allow_cpu_fallback=True)
    with tempfile.TemporaryDirectory() as folder:
        compiled = qairt.load(qairt.compile(model, config=config).save(folder, verify=False))
    result = compiled(inputs)
    print(f"{model.name}:", ", ".join(f"{s.kind} ({len(s.nodes)})" for s in compiled.stages))
    print(f"  {result.run}")
    for name, expected in on_cpu(path, inputs).items():
        actual = result[name]
        if expected.dtype.kind == "f" and expected.shape == actual.shape:
            print(f"  {name} {list(actual.shape)}: {sqnr_db(expected, actual):.1f} dB")
        else:
            print(f"  {name}: {actual.ravel()[:20]}, and on the CPU {expected.ravel()[:20]}")
    return result.run.npu_share > 0.9 and result.run.verified.status == "passed"


if __name__ == "__main__":
    cases = [(sys.argv[1], {"image": real_models.photograph("coffee")}), piper()]
    sys.exit(not all([run(*case) for case in cases]))  # noqa: C419 - both are to run.
