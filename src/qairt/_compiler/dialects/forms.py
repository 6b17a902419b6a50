"""States which forms of an operator a rule implements, so that no setting is ignored."""

from collections.abc import Callable
from typing import NoReturn

from qairt._graph.rules import Obstacle, Site

WINDOW = "auto_pad dilations group kernel_shape pads strides"
"""The attributes of a Conv."""


def refuse(feature: str) -> NoReturn:
    raise Obstacle(
        f"it has {feature}, and is rewritten for the NPU only without that",
        "Use the model as exported, before ONNX Runtime's tools changed it, or pass "
        "`allow_cpu_fallback=True`.",
    )


def accept(
    attributes: str = "", inputs: int | None = None, outputs: int = 1, **idle: object
) -> Callable[[Site], bool]:
    """Make a rule's condition, which refuses all that the rule does not read.

    The rule reads `attributes`, and its first `inputs` and `outputs`. `idle` gives other
    attributes with the values at which they have no effect.
    """

    def check(op: Site) -> bool:
        for name, field in op.node.attributes.items():
            if name not in attributes.split() and (name not in idle or field.value != idle[name]):
                refuse(f"the attribute {name}={field.value!r}")
        for x in filter(None, () if inputs is None else op.inputs[inputs:]):
            refuse(f"the input {x.value.name!r}")
        for index in filter(op.wants, range(outputs, len(op.outputs))):
            refuse(f"the output {op.outputs[index].value.name!r}")
        return True

    return check


def get_attributes(op: Site, *left_out: str) -> dict[str, object]:
    """Get the node's attributes, but for those whose names start like one of `left_out`."""
    fields = op.node.attributes.items()
    return {name: field for name, field in fields if not name.startswith(left_out)}
