"""Embeds sentences with MiniLM on the Hexagon NPU, and prints their similarities beside the CPU's.

Run it with `make demo`. On an x86 machine the NPU is Qualcomm's emulator.
"""

import itertools
import tempfile

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import qairt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
TOKENS = 32
SENTENCES = [
    "A cat sleeps on the warm windowsill.",
    "The kitten is napping in the sun.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing dearer.",
]


def download(filename: str) -> str:
    return hf_hub_download(REPOSITORY, filename, revision=REVISION)


def tokenize(sentences: list[str]) -> list[dict[str, np.ndarray]]:
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    return [
        {
            "input_ids": np.array([tokens.ids]),
            "attention_mask": np.array([tokens.attention_mask]),
            "token_type_ids": np.array([tokens.type_ids]),
        }
        for tokens in map(tokenizer.encode, sentences)
    ]


def similarities(
    results: list[qairt.ExecutionResult], inputs: list[dict[str, np.ndarray]]
) -> np.ndarray:
    """A sentence's embedding is the mean of its tokens' states, padding aside."""
    states = np.concatenate([result["last_hidden_state"] for result in results])
    masks = np.concatenate([each["attention_mask"] for each in inputs])
    embeddings = (states * masks[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings @ embeddings.T


def main() -> None:
    print(f"Downloading {REPOSITORY} and compiling it for Snapdragon 8 Gen 3")
    sizes = [("batch_size", 1), ("sequence_length", TOKENS)]
    model = qairt.convert(download("onnx/model.onnx"), define_symbol=sizes)
    config = qairt.CompileConfig(backend="HTP", soc_details="chipset:SM8650")
    compiled = qairt.compile(model, config=config)

    inputs = tokenize(SENTENCES)
    on_npu, on_cpu = list(compiled.map(inputs)), list(model.map(inputs))
    for result in on_npu:
        print(result.run)
    with tempfile.TemporaryDirectory() as folder:
        binary = compiled.save(folder)
        same = np.array_equal(
            qairt.load(binary)(inputs[0])["last_hidden_state"], on_npu[0]["last_hidden_state"]
        )
        print(f"Saved {binary.stat().st_size / 1e6:.0f} MB; identical after loading: {same}")

    npu, cpu = similarities(on_npu, inputs), similarities(on_cpu, inputs)
    print(f"\n{'NPU':>6} {'CPU':>6}")
    for a, b in itertools.combinations(range(len(SENTENCES)), 2):
        print(f"{npu[a, b]:6.3f} {cpu[a, b]:6.3f}  {SENTENCES[a]:<40} {SENTENCES[b]}")


if __name__ == "__main__":
    main()
