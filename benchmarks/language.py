"""A language model's estimated speed beside its plain export on the stock stack, in one run.

    python -m benchmarks.language [--model REPOSITORY] [--precision fp16 w8a16 w4a16]

Both sides are Qualcomm's estimates as SA8775, for a context of 1,024. A prompt has 128 tokens, and
ends with the first new token's logits. `--host` instead measures the host's work for each token,
and `--memory` the peak of a build.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import qairt
from benchmarks import npu_stock
from benchmarks.memory import run_watched
from qairt._language.checkpoint import open_checkpoint
from qairt._protocol import frames

CHIP, SOC_MODEL, CONTEXT, PROMPT = "SA8775", 52, 1024, 128
# Of the activations and the weights.
BITS = {"fp16": (0, 8), "w8a16": (16, 8), "w4a16": (16, 4)}


def build(source, precision):
    return qairt.LanguageModel.build(source, soc_details=CHIP, precision=precision)


def export_plainly(source, tokens, path):
    """Export transformers' own forward pass, with a cache of fixed size. Give a sample."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, *past):
            cache = transformers.DynamicCache()
            for index in range(len(past) // 2):
                cache.update(past[2 * index], past[2 * index + 1], index)
            result = self.model(ids, mask, positions, cache, use_cache=True, logits_to_keep=1)
            return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    config, known = model.config, CONTEXT - tokens
    shape = (1, config.num_key_value_heads, known, model.model.layers[0].self_attn.head_dim)
    sample = {
        "ids": torch.randint(config.vocab_size, (1, tokens)),
        "mask": torch.full((1, 1, tokens, CONTEXT), -100.0).triu(known + 1),
        "positions": torch.arange(known, CONTEXT)[None],
    }
    sample |= {f"past_{i}": torch.randn(shape) for i in range(2 * config.num_hidden_layers)}
    # The provider cannot finalize what the newer exporter writes for one token.
    torch.onnx.export(
        Step().eval(),
        (*sample.values(),),
        path,
        input_names=[*sample],
        opset_version=17,
        dynamo=False,
    )
    return {name: tensor.numpy() for name, tensor in sample.items()}


def estimate_stock(source, tokens, precision, folder):
    """Give tokens per second, and whether the estimate leaves anything out."""
    exported, prepared = str(folder / "exported.onnx"), str(folder / "prepared.onnx")
    sample = npu_stock.call_apart(export_plainly, source, tokens, exported)
    activations, weights = BITS[precision]
    npu_stock.call_apart(npu_stock.prepare, exported, [], [sample], activations, prepared, weights)
    seconds, is_partial, _ = npu_stock.call_apart(npu_stock.estimate, prepared, SOC_MODEL, {})
    return tokens / seconds, is_partial


def compare_speed(source, precisions):
    print("| Precision | Tokens per second | Stock | Ours | Ratio |\n|---|---|---:|---:|---:|")
    for precision in precisions:
        ours = build(source, precision).estimate()
        for kind, tokens, rate in (("Prompt", PROMPT, ours.prompt), ("Decode", 1, ours.decode)):
            with tempfile.TemporaryDirectory() as folder:
                stock, is_partial = estimate_stock(source, tokens, precision, Path(folder))
            marks = "*" * is_partial, "*" * bool(ours.untimed_steps)
            print(
                f"| {precision} | {kind} | {stock:,.0f}{marks[0]} | {rate:,.0f}{marks[1]} "
                f"| {rate / stock:.1f} |",
                flush=True,
            )


def measure_host(model, prompt, **sampling):
    """Give a token's median ms of this thread's work, and of all that is not the NPU's."""
    stream = model.stream(prompt, max_new_tokens=13, seed=0, verify="off", **sampling)
    work, wall = np.diff([(time.thread_time(), time.perf_counter()) for _ in stream], axis=0).T
    pauses = wall - stream.reply.run.latency._samples
    return " | ".join(f"{1e3 * np.median(seconds):.2f}" for seconds in (work, pauses))


def compare_host_work(source, precisions):
    # Spinning while the NPU runs is waiting, and no work.
    frames._SPIN_SECONDS = 0
    print("| Precision | Tokens so far | Sampling | Host's work, ms | NPU's pause, ms |")
    print("|---|---:|---|---:|---:|")
    samplings = {"Greedy": {}, "`top_p`": {"temperature": 0.8, "top_p": 0.9}}
    for precision in precisions:
        with build(source, precision) as model:
            for prompt in ("Once upon a time", "It was cold. " * 220 + "Once upon a time"):
                for name, sampling in samplings.items():
                    length = len(model.tokenize(prompt))
                    times = measure_host(model, prompt, **sampling)
                    print(f"| {precision} | {length} | {name} | {times} |", flush=True)


def measure_memory(source, precisions):
    """Build from nothing, and watch the resident memory of that process and its workers."""
    weights = sum(
        f.stat().st_size for f in open_checkpoint(source, CONTEXT).folder.glob("*.safetensors")
    )
    code = "import sys, qairt; qairt.LanguageModel.build(sys.argv[1], precision=sys.argv[2])"
    for precision in precisions:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", code, source, precision]
            done, peak = run_watched(command, os.environ | {"QAIRT_CACHE_DIR": cache})
        assert done.returncode == 0, done.stderr
        ratio = f"{peak / weights:.2f} times the weights' files"
        print(f"{precision}: {peak / 1e6:,.0f} MB, {ratio}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", nargs="+", choices=BITS, default=list(BITS))
    for flag, measure in (("--host", compare_host_work), ("--memory", measure_memory)):
        parser.add_argument(
            flag, dest="measure", action="store_const", const=measure, default=compare_speed
        )
    arguments = parser.parse_args()
    arguments.measure(arguments.model, arguments.precision)


if __name__ == "__main__":
    main()
