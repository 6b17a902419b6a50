"""The flags that several commands share. `loading.py` turns their values into objects.

A parameter whose type is one of the named tuples stands for a flag for each of its fields.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="An .onnx, .tflite, .pt2, .pt, .dlc or .bin file.")
]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="An .npy or .npz file, an image or a .txt input list; repeat it for more inputs or "
        "more inferences. Without any, inputs are random.",
    ),
]
Dataset = Annotated[
    list[str] | None,
    Option(
        "--input",
        "--dataset",
        "--input-list",
        "-i",
        metavar="[NAME=]PATH",
        help="Typical inputs: a folder, an input list, or .npy, .npz or image files; repeatable.",
    ),
]
Backend = Annotated[
    str | None,
    Option("--backend", "-b", metavar="NAME", help="HTP, CPU, GPU, AIC, HTP_MCP or LPAI."),
]
Chip = Annotated[
    str | None,
    Option(
        "--chip",
        "--chipset",
        "--soc",
        metavar="CHIP",
        help="A chipset such as SM8650, or a SoC spec. `qairt chips` lists them.",
    ),
]
Device = Annotated[
    str | None,
    Option(
        "--device",
        metavar="DEVICE",
        help="An adb serial, user@host for ssh, or TYPE:IDENTIFIER such as qnx:user@host.",
    ),
]
Graph = Annotated[str | None, Option("--graph", metavar="NAME", help="One of several graphs.")]
State = Annotated[
    list[str] | None,
    Option("--state", metavar="OUTPUT=INPUT", help="Feed an output back; repeatable."),
]
CpuFallback = Annotated[
    bool, Option("--allow-cpu-fallback", help="Run the nodes that the NPU lacks on the CPU.")
]
ConfigFile = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="Backend-extension JSON, as for qnn-net-run."),
]
Cluster = Annotated[
    str | None,
    Option("--cluster", metavar="ADDRESS", help="Spread the work over this Dask scheduler."),
]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Verify = Annotated[
    str, Option(metavar="WHEN", help="Compare results with the CPU's: auto, first, always or off.")
]


class Conversion(NamedTuple):
    """The flags that say how a model is converted."""

    dimensions: Annotated[
        list[str] | None,
        Option("--dim", metavar="NAME=SIZE", help="Fix a named dimension; repeatable."),
    ] = None
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="INPUT=1,3,224,224", help="Fix an input's shape; repeatable."),
    ] = None
    constants: Annotated[
        list[str] | None,
        Option("--constant", metavar="INPUT=VALUE", help="Make an input a constant; repeatable."),
    ] = None
    batch: Annotated[int | None, Option(metavar="N", help="Dimension 0 of every input.")] = None
    start_at: Annotated[
        list[str] | None,
        Option(metavar="TENSOR", help="Make a tensor an input, and drop what computes it."),
    ] = None
    end_at: Annotated[
        list[str] | None,
        Option(metavar="TENSOR", help="End the model at this tensor; repeatable."),
    ] = None
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="For pictures: (pixel * scale - mean) / std.")
    ] = None
    std: Annotated[str | None, Option(metavar="R,G,B")] = None
    scale: Annotated[str | None, Option(metavar="X", help="By default 1/255.")] = None
    bgr: Annotated[bool, Option("--bgr", help="The model takes blue first.")] = False
    resize: Annotated[str | None, Option(metavar="HOW", help="stretch, crop or letterbox.")] = None
    fold_preprocess: Annotated[
        bool,
        Option("--fold-preprocess", help="Have the graph do that, and take uint8 NHWC pixels."),
    ] = False


class Measurement(NamedTuple):
    """The flags that say what `bench` and `profile` run, and where."""

    inputs: Inputs = None
    backend: Backend = None
    chip: Chip = None
    device: Device = None
    perf_profile: Annotated[
        str | None, Option(metavar="NAME", help="burst, balanced, power_saver and others.")
    ] = None
    graph: Graph = None
    allow_cpu_fallback: CpuFallback = False
    verify: Verify = "auto"
    config: ConfigFile = None


def spread_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each named tuple of a command as its fields, and join them for the call."""
    own = inspect.signature(command).parameters
    groups = {n: p.annotation for n, p in own.items() if p.annotation in (Conversion, Measurement)}

    @functools.wraps(command)
    def call(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(*map(flags.pop, group._fields))
        command(**flags)

    spread: list[inspect.Parameter] = []
    for name, parameter in own.items():
        fields = inspect.signature(groups[name]).parameters if name in groups else {name: parameter}
        spread += (field.replace(kind=field.KEYWORD_ONLY) for field in fields.values())
    call.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    return call
