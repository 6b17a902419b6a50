"""A real language model on the emulator against transformers: perplexity, greedy tokens and Genie.

    python -m scripts.language_model TEXT [--model REPOSITORY] [--precision fp16 w8a16 w4a16]

TEXT is a file of plain text, such as a book. Its lines are joined, and `--windows` runs of 512
tokens are taken from all over it. It exits with 1 if a perplexity is higher than allowed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import qairt
from tests.language.genie import ask_genie

WINDOW, GENIE_TOKENS = 512, 6
ALLOWED = {"fp16": 0.01, "w8a16": 0.03, "w4a16": 0.15}
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def measure_perplexity(compute_logits, windows):
    losses = [
        torch.nn.functional.cross_entropy(
            torch.as_tensor(compute_logits(tokens)[:-1]), torch.tensor(tokens[1:])
        )
        for tokens in windows
    ]
    return float(torch.stack(losses).mean().exp())


def compare_replies(model, float_model, tokenizer, count):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert model.tokenize(QUESTION) == prompt
    options = {"max_new_tokens": count, "do_sample": False, "repetition_penalty": 1.0}
    greedy = float_model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    reply = model.generate(QUESTION, max_new_tokens=count)
    pairs = enumerate(zip(reply.token_ids, greedy, strict=False))
    same = next((index for index, (ours, theirs) in pairs if ours != theirs), len(greedy))
    print(f"  {reply.text!r}\n  {reply.run}")
    print(f"  The first {same} of {len(greedy)} tokens are transformers'", flush=True)


def try_genie(model, tokenizer):
    text = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    with tempfile.TemporaryDirectory() as folder:
        size = sum(file.stat().st_size for file in model.save(folder).glob("device/*.bin"))
        answer = ask_genie(folder, text, GENIE_TOKENS)
    print(f"  {size / 1e6:.0f} MB for a device. Genie says {answer!r}", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", nargs="+", choices=ALLOWED, default=list(ALLOWED))
    parser.add_argument("--chip", default="SA8775")
    parser.add_argument("--windows", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=0, help="also compare a reply this long")
    parser.add_argument("--genie", action="store_true", help="also save it, and ask Genie")
    arguments = parser.parse_args()

    source, is_right = arguments.model, True
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    float_model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = tokenizer.encode(" ".join(arguments.text.read_text(encoding="utf-8").split()))
    starts = np.linspace(0, len(tokens) - WINDOW, arguments.windows + 2, dtype=int)[1:-1]
    windows = [tokens[start : start + WINDOW] for start in starts]
    exact = measure_perplexity(lambda ids: float_model(torch.tensor([ids])).logits[0], windows)
    print(f"float32: perplexity {exact:.3f} on {len(windows) * WINDOW:,} tokens", flush=True)

    for precision in arguments.precision:
        options = {"soc_details": arguments.chip, "precision": precision}
        with qairt.LanguageModel.build(source, **options) as model:
            found = measure_perplexity(model.logits, windows)
            is_right &= found / exact - 1 <= ALLOWED[precision]
            print(f"{precision}: perplexity {found:.3f}, {found / exact - 1:+.2%}", flush=True)
            if arguments.tokens:
                compare_replies(model, float_model, tokenizer, arguments.tokens)
            if arguments.genie:
                try_genie(model, tokenizer)
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
