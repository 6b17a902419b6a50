"""Calibration and held-out data for the real models. The two never overlap."""

import itertools

import numpy as np

from tests.support import real_models

CALIBRATION_PHOTOGRAPHS = (
    "astronaut",
    "brick",
    "camera",
    "coins",
    "grass",
    "hubble_deep_field",
    "immunohistochemistry",
    "retina",
    "rocket",
)
# The first three show something that ImageNet has a class for, or nearly so.
HELD_OUT_PHOTOGRAPHS = ("chelsea", "coffee", "clock", "moon", "page", "text", "gravel", "cell")

CALIBRATION_SENTENCES = (
    "The ferry leaves the harbour at dawn.",
    "Add two spoons of sugar and stir until it dissolves.",
    "Why does my laptop keep losing its wireless connection?",
    "Interest rates rose for the third time this year, and house prices began to fall.",
    "No.",
    "She plays the cello in a small orchestra.",
    "The patient reported a mild headache and a fever of 38.5 degrees.",
    "Our team lost 3-1 after extra time.",
    "Glaciers carve deep valleys as they move, leaving ridges of rock and gravel behind them "
    "when the climate warms and the ice retreats towards the high mountains again.",
    "Please send me the invoice by Friday.",
    "A compiler translates source code into machine instructions.",
    "What a wonderful surprise!",
    "The treaty was signed in 1648 and ended thirty years of war.",
    "cheap flights to lisbon",
    "Owls hunt at night and swallow their prey whole.",
    "I did not enjoy the film, although the acting was good.",
)
HELD_OUT_SENTENCES = (
    "A dog runs along the beach.",
    "How do I reset a forgotten password?",
    "The central bank expects inflation to slow down next spring.",
    "Thanks!",
    "Bake the bread for forty minutes, then let it cool on a rack.",
    "Jupiter has dozens of moons, and four of them are visible through binoculars.",
    "used bicycles near me",
    "The jury could not agree on a verdict.",
)


def photographs(names):
    return [real_models.photograph(name) for name in names]


def crops(names, count):
    """Parts of the photographs in turn, of a fifth of their area or more."""
    import skimage.data
    from PIL import Image

    random, found = np.random.default_rng(0), []
    pictures = [Image.fromarray(getattr(skimage.data, name)()) for name in names]
    for picture in itertools.islice(itertools.cycle(pictures), count):
        side = random.uniform(0.45, 1) * min(picture.size)
        left, top = (random.uniform(0, size - side) for size in picture.size)
        found.append(
            real_models.prepare_picture(picture.crop((left, top, left + side, top + side)))
        )
    return found


def sentences(texts):
    return [real_models.minilm_inputs(text) for text in texts]


def embedding(hidden_state, inputs):
    """The unit vector of a sentence: the mean over its tokens, padding left out."""
    vector = hidden_state[inputs["attention_mask"] == 1].mean(axis=0)
    return vector / np.linalg.norm(vector)
