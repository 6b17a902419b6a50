"""Real models at pinned versions, downloaded once into a folder outside the project."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock
from huggingface_hub import hf_hub_download

from tests.support import classifiers

FOLDER = Path(os.environ.get("QAIRT_TEST_DATA") or platformdirs.user_cache_dir("open-qairt-tests"))
MINILM = {
    "repo_id": "Xenova/all-MiniLM-L6-v2",
    "revision": "751bff37182d3f1213fa05d7196b954e230abad9",
}
RESNET18 = {
    "repo_id": "timm/resnet18.a1_in1k",
    "revision": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
RESNET50 = {
    "repo_id": "timm/resnet50.a1_in1k",
    "revision": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
MOBILENET_V2 = {
    "repo_id": "timm/mobilenetv2_100.ra_in1k",
    "revision": "5afa12513b048c79b9147a5d210e9bdc50035481",
}
MINILM_SYMBOLS = [("batch_size", 1), ("sequence_length", 32)]


def kept(name, make):
    """The path of a file in the test data folder; `make()` gives its bytes the first time."""
    path = FOLDER / name
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = path.with_suffix(".partial")
            partial.write_bytes(make())
            partial.replace(path)
    return path


def _downloaded(model, filename):
    return Path(hf_hub_download(filename=filename, **model))


def minilm():
    return kept("minilm.onnx", lambda: _downloaded(MINILM, "onnx/model.onnx").read_bytes())


def minilm_quantized():
    """As published, after ONNX Runtime's dynamic quantization."""
    name = "onnx/model_quantized.onnx"
    return kept("minilm-quantized.onnx", lambda: _downloaded(MINILM, name).read_bytes())


def minilm_inputs(sentence, length=32):
    """The tokens of a sentence, padded to `length`."""
    from tokenizers import Tokenizer

    path = kept("minilm-tokenizer.json", lambda: _downloaded(MINILM, "tokenizer.json").read_bytes())
    encoding = Tokenizer.from_file(str(path)).encode(sentence)
    tokens = [token for token in encoding.ids if token != 0][:length]
    ids = np.zeros((1, length), np.int64)
    ids[0, : len(tokens)] = tokens
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _from_wheel(requirement, member):
    # Without its dependencies: silero-vad would pull in PyTorch.
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return wheel.read(member)


def magika():
    member = "magika/models/standard_v3_3/model.onnx"
    return kept("magika.onnx", lambda: _from_wheel("magika==1.0.3", member))


def silero_vad():
    member = "silero_vad/data/silero_vad.onnx"
    return kept("silero_vad.onnx", lambda: _from_wheel("silero-vad==6.2.3", member))


def mediapipe():
    """The folder of the 14 float TFLite models in MediaPipe's wheel."""
    folder = FOLDER / "mediapipe"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        if not folder.exists():
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch]
            subprocess.run([*download, "--python-version=3.11", "mediapipe==0.10.14"], check=True)
            (models := Path(scratch, "models")).mkdir()
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                for name in (name for name in wheel.namelist() if name.endswith(".tflite")):
                    (models / Path(name).name).write_bytes(wheel.read(name))
            models.rename(folder)
    return folder


def resnet18():
    """ResNet-18 with timm's weights: `image` float32[1, 3, 224, 224] to `logits` [1, 1000]."""
    return _keep_classifier("resnet18", RESNET18, classifiers.build_resnet)


def resnet50():
    return _keep_classifier("resnet50", RESNET50, classifiers.build_resnet)


def mobilenet_v2():
    return _keep_classifier("mobilenet_v2", MOBILENET_V2, classifiers.build_mobilenet)


def _keep_classifier(name, repository, build):
    from safetensors.numpy import load_file

    def make():
        weights = load_file(_downloaded(repository, "model.safetensors"))
        return build(classifiers.Classifier(name, weights)).SerializeToString()

    return kept(f"{name}.onnx", make)


def dinov2_small():
    """`pixel_values` float32[1, 3, 224, 224] to the features of 257 tokens."""
    return kept("dinov2.onnx", lambda: _export("facebook/dinov2-small", (1, 3, 224, 224)))


def whisper_tiny_encoder():
    """`input_features` float32[1, 80, 3000] to the features of 1,500 tokens."""
    return kept("whisper.onnx", lambda: _export("openai/whisper-tiny", (1, 80, 3000)))


def _export(repository, shape):
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(repository, attn_implementation="eager").eval()
    model = model.encoder if model.config.is_encoder_decoder else model
    with torch.no_grad():
        exported = torch.onnx.export(
            model, (torch.zeros(shape),), output_names=["features"], opset_version=21, verbose=False
        )
    del exported.model.graph.outputs[1:]
    exported.optimize()
    return exported.model_proto.SerializeToString()


def photograph(name):
    """One of the photographs that scikit-image ships, prepared as ImageNet models expect."""
    import skimage.data
    from PIL import Image

    return prepare_picture(Image.fromarray(getattr(skimage.data, name)()))


def prepare_picture(image):
    from PIL import ImageOps

    image = ImageOps.fit(image.convert("RGB"), (224, 224))
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def mediapipe_picture(name, shape):
    """One of those photographs as MediaPipe's models take it: NHWC, from 0 to 1."""
    import skimage.data
    from PIL import Image, ImageOps

    image = ImageOps.fit(
        Image.fromarray(getattr(skimage.data, name)()).convert("RGB"), shape[2:0:-1]
    )
    return np.float32(image)[None] / 255
