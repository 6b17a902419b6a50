"""Runs random graphs with every rewrite for speed, and counts those that lose accuracy by it.

python -m scripts.rewrites [--count 200] [--seed 0]
"""

import argparse
import collections
import random

import qairt
from qairt._compiler.speed.registry import REWRITES
from tests.speed import graphs
from tests.support.graphs import on_cpu, sqnr_db

FORCED = dict.fromkeys((rewrite.name for rewrite in REWRITES), True)
MOST_LOST_DB = 3
CHOICES = {
    graphs.stem: {
        "size": [16, 30, 64, 96, 98, 130],
        "kernel": [1, 2, 3, 4, 5, 6, 7, 9, 11],
        "colours": [1, 2, 3, 4],
        "width": [1, 8, 24, 32, 64],
        "pad": [None, None, 0, 1],
    },
    graphs.signal: {
        "length": [128, 240, 256, 384, 600, 960, 1000, 2400],
        "channels": [1, 2, 3, 8, 16, 33, 64],
        "kernel": [1, 3, 5, 7, 11, 15],
        "stride": [1, 1, 2, 3, 4],
        "dilation": [1, 1, 2, 3],
        "depthwise": [False, False, True],
        "activation": ["Gelu", "Relu", "Sigmoid", "Tanh", "HardSwish", "Elu"],
        "batch": [1, 1, 2],
    },
    graphs.classifier: {"size": [2, 3, 7], "channels": [2, 5, 32, 40], "width": [2, 16, 33]},
    graphs.embedding: {"words": [16384, 20001], "width": [64, 65, 96], "tokens": [1, 7, 33, 300]},
    graphs.transformer: {
        "tokens": [8, 17, 32, 64, 77, 96, 120, 257],
        "width": [24, 48, 96],
        "heads": [2, 3, 4, 12],
        "mask": [None, "keys", "zeros"],
        "checks_nan": [False, False, True],
        "batch": [1, 1, 2],
    },
}


def run(model, sample, chip, rewrites):
    config = qairt.CompileConfig(backend="HTP", soc_details=chip, rewrites=rewrites)
    with qairt.compile(model, config=config) as compiled:
        return compiled(sample, verify="off")["y"], compiled.rewrites


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    arguments, tally = parser.parse_args(), collections.Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        draw = random.Random(seed).choice
        build, bits = draw([*CHOICES, graphs.signal]), draw([None, 8, 16])
        fields = {name: draw(values) for name, values in CHOICES[build].items()}
        chip = draw(["SM8650", "SM8650", "SM8850", "QCS6490" if bits else "SM8550"])
        graph, label = build(**fields), f"{seed}: {build.__name__} {fields} {bits} {chip}"
        model, expected = graph.convert(bits), on_cpu(graph.make_proto(), graph.sample)["y"]
        try:
            plain = sqnr_db(expected, run(model, graph.sample, chip, False)[0])
        except qairt.QairtError:
            tally["refused anyway"] += 1
            continue
        try:
            found, made = run(model, graph.sample, chip, FORCED)
        except qairt.QairtError as error:
            tally["refused"] += 1
            print(label, str(error)[:200], flush=True)
            continue
        is_worse = not sqnr_db(expected, found) >= min(plain, 55) - MOST_LOST_DB
        tally.update(["worse" if is_worse else "as accurate", *made])
        if is_worse:
            print(label, f"{plain:.1f} dB, then {sqnr_db(expected, found):.1f}", made, flush=True)
    print(dict(tally))
    return int(bool(tally["worse"]))


if __name__ == "__main__":
    raise SystemExit(main())
