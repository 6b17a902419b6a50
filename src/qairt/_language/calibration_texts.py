"""The tokens on which a model is quantized: those of the user's texts, or of its own."""

import itertools
from collections.abc import Sequence

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.progress import track
from qairt._core.tensors import Array
from qairt._language.checkpoint import Checkpoint
from qairt._language.reference import compute_logits, run_layers
from qairt._language.sampling import Sampler
from qairt._language.text import Tokenizer

_MOST_TEXTS, _LENGTH, _FEWEST_TOKENS = 64, 128, 128
_MOST_CHARACTERS = 1 << 17
_OPENINGS = (
    *("It was late in the autumn when", "Chapter 3\n\n", "The committee said on Tuesday that"),
    *("def parse(text):\n", "Proof. Let n = 12, and", '"I cannot tell," said', "Ingredients:\n-"),
    *("In 1874, the", "Abstract. We", "My grandmother always", "Die Stadt liegt", "Once upon a"),
    *("Cells of this kind", "How to repair", "Dear Sir,\n", "The river"),
)
_QUESTIONS = (
    *("Tell me a short story.", "How do vaccines work?", "What is 17 times 23?"),
    *("Write a function that sorts a list.", "Plan a weekend in Kyoto.", "Hello! Who are you?"),
)


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str], vocabulary: int) -> Array:
    """Join the texts and cut them into rows, each of which starts as a prompt does."""
    start = tokenizer.encode("", 1)
    some = texts[:: max(len(texts) // _MOST_TEXTS // 16, 1)]
    share = _MOST_CHARACTERS // max(len(some), 1)
    tokens = [t for text in some for t in tokenizer.encode(text[:share], share)[len(start) :]]
    tokens = [token for token in tokens if token < vocabulary]
    if len(tokens) < _FEWEST_TOKENS:
        raise ArgumentError(
            f"calibration_texts have {len(tokens)} tokens, too few to quantize on. Give at least "
            f"{_FEWEST_TOKENS}, better {_MOST_TEXTS * _LENGTH:,}, or leave them out."
        )
    size = _LENGTH - len(start)
    count = min(len(tokens) // size, _MOST_TEXTS)
    places = np.linspace(0, len(tokens) - size, count).astype(int)
    return np.array([[*start, *tokens[place : place + size]] for place in places])


def write_texts(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Array:
    """Have the float model continue some openings and answer some questions, all at once."""
    from ml_dtypes import bfloat16

    arch, sampler = checkpoint.architecture, Sampler(1.0, None, None, seed=0)
    prompts = [tokenizer.encode(opening, _LENGTH) for opening in _OPENINGS]
    if tokenizer.conventions.chat_template is not None:
        chats = ([{"role": "user", "content": question}] for question in _QUESTIONS)
        prompts += [tokenizer.encode(chat, _LENGTH) for chat in chats]
    # A narrow model has few weights in a row, and needs no more tokens than this to fit them.
    count = min(_MOST_TEXTS, max(len(prompts), arch.mlp_width // 16))
    prompts = list(itertools.islice(itertools.cycle(filter(None, prompts)), count))
    tokens = np.zeros((count, _LENGTH), np.int64)
    shape = (arch.layers, 2, count, arch.kv_heads, 1, _LENGTH, arch.head_size)
    # In float32 they could outweigh the model, and the texts only have to be plausible.
    caches, logits = np.zeros(shape, bfloat16), np.zeros((count, 1))
    for place in track(range(_LENGTH), "Writing texts to calibrate on", _LENGTH):
        for row, prompt in enumerate(prompts):
            is_given = place < len(prompt) and prompt[place] < arch.vocabulary
            tokens[row, place] = prompt[place] if is_given else sampler.choose(logits[row])
        hidden = run_layers(checkpoint, tokens[:, place : place + 1], place, caches)
        logits = compute_logits(checkpoint, hidden[:, 0])
    return tokens
