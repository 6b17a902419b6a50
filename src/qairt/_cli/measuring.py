"""What `qairt profile` and `qairt bench` have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from qairt._core.tensors import GraphSpec

PerfProfile = Annotated[
    str | None, Option(metavar="NAME", help="burst, balanced, power_saver and others.")
]


def make_execution_fields(
    model: object, backend: str | None, chip: str | None, device: str | None, config: Path | None
) -> dict[str, Any]:
    from qairt._cli import loading

    return loading.make_placement_fields(model, backend, chip, bool(device), config) | {
        "device": loading.open_device(device),
        # Inferences that overlap would slow each other.
        "streams": 1,
    }


def describe_inputs(inputs: Sequence[str] | None, graph: "GraphSpec") -> list[str]:
    if inputs:
        return []
    if all(tensor.is_fixed for tensor in graph.inputs):
        return ["The inputs were random."]
    return ["The inputs were random, with every open dimension at 1 (see --dim)."]
