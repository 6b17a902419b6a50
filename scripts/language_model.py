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


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", nargs="+", choices=ALLOWED, default=list(ALLOWED))
    parser.add_argument("--chip", default="SA8775")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16, help="the length of the greedy reply")
    parser.add_argument("--genie", action="store_true", help="also save it, and ask Genie")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    float_model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32
    )
    tokens = tokenizer.encode(" ".join(arguments.text.read_text(encoding="utf-8").split()))
    starts = np.linspace(0, len(tokens) - WINDOW, arguments.windows + 2, dtype=int)[1:-1]
    windows = [tokens[start : start + WINDOW] for start in starts]
    exact = measure_perplexity(lambda ids: float_model(torch.tensor([ids])).logits[0], windows)
    text = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    greedy = float_model.generate(
        torch.tensor([prompt]),
        max_new_tokens=arguments.tokens,
        do_sample=False,
        repetition_penalty=1.0,
    )[0, len(prompt) :].tolist()
    print(f"float32: perplexity {exact:.3f} on {len(windows) * WINDOW:,} tokens", flush=True)

    is_right = True
    for precision in arguments.precision:
        with qairt.LanguageModel.build(
            arguments.model, soc_details=arguments.chip, precision=precision
        ) as model:
            assert model.tokenize(QUESTION) == prompt
            reply = model.generate(QUESTION, max_new_tokens=arguments.tokens)
            pairs = enumerate(zip(reply.token_ids, greedy, strict=False))
            same = next((index for index, (a, b) in pairs if a != b), len(reply.token_ids))
            print(f"{precision}: {reply.text!r}\n  {reply.run}", flush=True)
            print(f"  The first {same} of {len(greedy)} tokens are transformers'", flush=True)
            perplexity = measure_perplexity(model.logits, windows)
            print(f"  Perplexity {perplexity:.3f}, {perplexity / exact - 1:+.2%}", flush=True)
        if arguments.genie:
            with tempfile.TemporaryDirectory() as folder:
                files = list(model.save(folder).glob("device/*.bin"))
                answer = ask_genie(folder, text, GENIE_TOKENS)
                size = sum(file.stat().st_size for file in files) / 1e6
            print(f"  {size:.0f} MB for a device. Genie says {answer!r}", flush=True)
        is_right &= perplexity / exact - 1 <= ALLOWED[precision]
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
