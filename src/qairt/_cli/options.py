"""The flags that several commands share. `loading.py` turns their values into objects."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .dlc or .bin file.")]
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
Dimensions = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=SIZE", help="Fix a named dimension; repeatable."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="INPUT=1,3,224,224", help="Fix an input's shape; repeatable."),
]
Constants = Annotated[
    list[str] | None,
    Option("--constant", metavar="INPUT=VALUE", help="Turn an input into a constant; repeatable."),
]
Batch = Annotated[int | None, Option("--batch", metavar="N", help="Dimension 0 of every input.")]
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
    str,
    Option(metavar="WHEN", help="Compare results with the CPU's: auto, first, always or off."),
]
