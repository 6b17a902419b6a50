"""The models of the NPU benchmark, each with calibration data and held-out inputs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.quantization import real_data
from tests.support import real_models, speech

TOKENS = 128


class Subject(NamedTuple):
    """A model, the bits of its activations when quantized, and its data."""

    fetch: Callable[[], Path]
    activation_bits: int
    prepare: Callable[[str], dict]
    calibration: tuple[str, ...]
    held_out: str
    symbols: tuple[tuple[str, int], ...] = ()

    def list_calibration(self):
        return [self.prepare(each) for each in self.calibration]


def _hear(sentence):
    from transformers import WhisperFeatureExtractor

    features = WhisperFeatureExtractor()(speech.spoken(sentence), sampling_rate=speech.RATE)
    return {"input_features": features.input_features}


def _see(name):
    return lambda photograph: {name: real_models.photograph(photograph)}


_PICTURES = real_data.CALIBRATION_PHOTOGRAPHS, real_data.HELD_OUT_PHOTOGRAPHS[0]
_SENTENCES = real_data.CALIBRATION_SENTENCES, real_data.HELD_OUT_SENTENCES[5]
SUBJECTS = {
    "ResNet-18": Subject(real_models.resnet18, 8, _see("image"), *_PICTURES),
    "ResNet-50": Subject(real_models.resnet50, 8, _see("image"), *_PICTURES),
    "MiniLM": Subject(
        real_models.minilm,
        16,
        lambda sentence: real_models.minilm_inputs(sentence, TOKENS),
        *_SENTENCES,
        (("batch_size", 1), ("sequence_length", TOKENS)),
    ),
    "DINOv2-small": Subject(real_models.dinov2_small, 16, _see("pixel_values"), *_PICTURES),
    "Whisper-tiny": Subject(
        real_models.whisper_tiny_encoder, 16, _hear, _SENTENCES[0][6:10], _SENTENCES[1]
    ),
}
