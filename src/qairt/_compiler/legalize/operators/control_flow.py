"""The NPU runs a fixed list of nodes: loops are unrolled, and both sides of a branch computed."""

import numpy as np
import onnx_ir as ir

from qairt._graph.inlining import inline
from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

CONTROL_FLOW = RuleSet("unroll-control-flow")

MAX_UNROLLED_NODES = 50_000


def require_affordable(steps: int, nodes_per_step: int) -> None:
    if steps * nodes_per_step > MAX_UNROLLED_NODES:
        raise Obstacle(
            f"the NPU has no loops, and its {steps} steps would unroll to about "
            f"{steps * nodes_per_step} nodes, above the limit of {MAX_UNROLLED_NODES}",
            "Export a model of fewer steps, and feed its state back with `map(..., state=...)`.",
        )


@CONTROL_FLOW.rule("If", "both branches are computed, and the condition selects")
def _if(op: Site, condition: Tensor) -> list[Tensor | None] | None:
    branches = op.attribute("then_branch"), op.attribute("else_branch")
    if (decided := condition.constant) is not None:
        return inline(op, branches[0 if decided.item() else 1], [])
    if any(
        value.shape is None or not value.shape.is_static() or value.shape != other.shape
        for value, other in zip(branches[0].outputs, branches[1].outputs, strict=True)
    ):
        raise Obstacle(
            f"its branch depends on {condition.value.name!r} at run time, and the branches do not "
            "give results of one fixed shape",
            "Fix the input that decides it with `constant_inputs`.",
        )
    chosen, otherwise = (_run(op, branch, []) for branch in branches)
    return [op.where(condition.reshape(), a, b) for a, b in zip(chosen, otherwise, strict=True)]


@CONTROL_FLOW.rule("Scan", "unrolled")
def _scan(op: Site, *inputs: Tensor) -> list[Tensor] | None:
    body, count = op.attribute("body"), op.attribute("num_scan_inputs")
    state, scanned = list(inputs[:-count]), inputs[-count:]
    results = len(op.outputs) - len(state)
    axes = op.attribute("scan_input_axes", [0] * count)
    backwards = op.attribute("scan_input_directions", [0] * count)
    steps = scanned[0].shape[axes[0]]
    require_affordable(steps, len(body))

    rows = []
    for step in range(steps):
        items = [
            tensor.pick(axis, steps - 1 - step if reverse else step)
            for tensor, axis, reverse in zip(scanned, axes, backwards, strict=True)
        ]
        outputs = _run(op, body, [*state, *items])
        state = outputs[: len(state)]
        rows.append(outputs[len(state) :])
    columns = zip(
        zip(*rows, strict=True),
        op.attribute("scan_output_axes", [0] * results),
        op.attribute("scan_output_directions", [0] * results),
        strict=True,
    )
    return state + [_stack(op, parts[:: -1 if back else 1], axis) for parts, axis, back in columns]


@CONTROL_FLOW.rule("Loop", "unrolled")
def _loop(
    op: Site, count: Tensor | None, condition: Tensor | None, *initial: Tensor
) -> list[Tensor] | None:
    body = op.attribute("body")
    endless = Obstacle(
        "the NPU has no loops, and the number of this one's steps depends on the data",
        "Export the loop's body as the model, and run the loop in Python.",
    )
    if count is None:
        raise endless
    (steps,) = op.integers(count)
    if steps <= 0 or (condition is not None and not op.known(condition).item()):
        return list(initial) if len(initial) == len(op.outputs) else None
    require_affordable(steps, len(body))

    state, rows = list(initial), []
    for step in range(steps):
        counters = [op.constant(step, np.int64), op.constant(True)]
        goes_on, *outputs = _run(op, body, [*counters, *state])
        state = outputs[: len(state)]
        rows.append(outputs[len(state) :])
        if condition is not None:
            if goes_on.constant is None:
                raise endless
            if not goes_on.constant.item():
                break
    return state + [_stack(op, parts, 0) for parts in zip(*rows, strict=True)]


def _run(op: Site, body: ir.Graph, arguments: list[Tensor]) -> list[Tensor]:
    return [output for output in inline(op, body, arguments) if output is not None]


def _stack(op: Site, parts: tuple[Tensor, ...], axis: int) -> Tensor:
    """Stack parts whose shapes appear only once the body's constants are folded."""
    return op("Concat", *(op("Unsqueeze", part, [axis]) for part in parts), axis=axis)
