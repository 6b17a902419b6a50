"""Many different inputs for the real models, none of them calibration data."""

import pydoc_data.topics
import re

import numpy as np
import skimage.data
from PIL import Image

from tests.quantization.real_data import HELD_OUT_PHOTOGRAPHS
from tests.support import real_models


def crop_photographs(count):
    """Random crops of the held-out photographs."""
    chance = np.random.default_rng(0)
    for index in range(count):
        name = HELD_OUT_PHOTOGRAPHS[index % len(HELD_OUT_PHOTOGRAPHS)]
        image = Image.fromarray(getattr(skimage.data, name)())
        side = int(min(image.size) * chance.uniform(0.3, 1))
        left, top = (int(chance.integers(0, size - side + 1)) for size in image.size)
        yield real_models.prepare_picture(image.crop((left, top, left + side, top + side)))


def pick_sentences(count):
    """Sentences of Python's language reference, from a few words to more than fit."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = sorted(set(re.findall(r"[A-Z][a-z]+ [^.]{5,200}\.", text)))
    chosen = np.random.default_rng(0).choice(sentences, count, replace=False)
    return [real_models.minilm_inputs(str(sentence)) for sentence in chosen]
