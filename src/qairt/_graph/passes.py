"""Runs named passes over an ONNX graph, and collects what they report.

A pass changes the model in place and keeps these rules:

- A tensor name of the source always means the source's value. A tensor that now holds something
  else gets a new name, and `context.renamed` records how it relates to the source's.
- Graph inputs and outputs keep their names and their order of elements. A repair may change their
  dtype or shape: the host casts, with a range check, and reshapes.
- New nodes come from a `Builder`, which names them after their anchor and infers their shapes.
- It reports each rewrite, or returns True for a change that it does not report. The graph is then
  tidied: sorted, and rid of dead nodes.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qairt._core.chips import Chip
from qairt._core.errors import CompileError, QairtError
from qairt._core.findings import AppliedRepair, InputLimit, Rejection
from qairt._core.source_map import TensorOrigin
from qairt._core.tensors import Values
from qairt._graph.graphs import tidy


@dataclass
class PassContext:
    """What passes may consult, and what they leave behind. Node names are the graph's own."""

    chip: Chip | None = None
    samples: Sequence[Values] = ()
    """Typical inputs of the graph that the first pass receives; may be empty."""
    pinned: Collection[str] = ()
    """Tensors that have encodings from a file, so that their values must stay what they are."""
    keeps_integer_weights: bool = False
    """Whether a small binary matters more than a fast one."""
    applied: list[AppliedRepair] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    renamed: dict[str, TensorOrigin] = field(default_factory=dict)
    input_limits: dict[str, InputLimit] = field(default_factory=dict)
    current_pass: str = ""

    def report(self, node: ir.Node, description: str) -> None:
        """Record a rewrite of `node`."""
        self.applied.append(AppliedRepair(self.current_pass, node.name or "", description))

    def refuse(self, node: ir.Node, reason: str, remedy: str = "") -> None:
        """Keep `node` from the NPU, whose lowering of it is wrong or crashes."""
        self.rejected.append(Rejection(node.name or "", node.op_type, reason, remedy))


_Apply = Callable[[ir.Model, PassContext], bool | None]


@dataclass(eq=False)
class Pass:
    """A named change to a model."""

    name: str
    apply: _Apply
    is_repair: bool = True
    """Whether `repairs` lists it and can leave it out."""


def make_pass(name: str, is_repair: bool = True) -> Callable[[_Apply], Pass]:
    """Make a decorator that turns a function into a pass."""
    return lambda apply: Pass(name, apply, is_repair)


def run_passes(model: ir.Model, passes: Iterable[Pass], context: PassContext) -> bool:
    """Run each pass once, and return whether any modified the graph."""
    modified = False
    for step in passes:
        context.current_pass, reported = step.name, len(context.applied)
        try:
            if step.apply(model, context) or len(context.applied) > reported:
                tidy(model)
                modified = True
        except (QairtError, MemoryError):
            raise
        except Exception as error:
            raise CompileError(
                f"The pass {step.name!r} failed on graph {model.graph.name!r}: {error!r}. Check "
                "the model with `onnx.checker`; if it is valid, this is a bug in open-qairt, and "
                "`repairs` can name the passes to run without this one."
            ) from error
    return modified
