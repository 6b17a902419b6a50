"""Passes made of rules, each of which replaces one kind of node.

A rule is a function of a `Site` and the node's inputs, with None for those that the node leaves
out. It returns the node's new outputs, or None to leave it alone, or raises an `Obstacle`.
Other rules may rewrite the nodes that it adds.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import onnx
import onnx_ir as ir

from qairt._graph.builder import Tensor
from qairt._graph.graphs import get_inputs, get_shape
from qairt._graph.inference import NoMatchError, infer_outputs
from qairt._graph.passes import Pass, PassContext
from qairt._graph.site import ADDED_BY, Obstacle, Site

__all__ = ["ANY_OPERATOR", "Obstacle", "RuleSet", "Site", "Tensor"]

# Rules write operators as this opset and later ones define them.
OLDEST_OPSET = 13
ANY_OPERATOR = "*"
# On a node: how to turn on a repair that would rewrite it, should the provider reject it.
REMEDY = "qairt.remedy"
# On a node: the rules that wrote it in place of its own operator, and so must not see it again.
_SETTLED = "qairt.settled"
# On a node: its outputs' shapes are known, which every pass would otherwise check again.
_SHAPED = "qairt.shaped"
# On a node with open outputs: what was known of its inputs when inference last failed to fix them.
_TRIED_WITH = "qairt.tried_with"

Rewrite = Callable[..., Tensor | Sequence[Tensor | None] | None]
_R = TypeVar("_R", bound=Rewrite)


class _Rule(NamedTuple):
    """A rewrite, with what `RuleSet.rule` was told of it."""

    rewrite: Rewrite
    arity: int
    when: Callable[[Site], bool] | None
    description: str
    fault: str


class RuleSet(Pass):
    """A pass that offers each node to the rules for its operator, until one of them applies."""

    def __init__(self, name: str) -> None:
        super().__init__(name, self._apply)
        self._rules: dict[str, tuple[_Rule, ...]] = {}

    def rule(
        self,
        operators: str,
        description: str,
        fault: str = "",
        when: Callable[[Site], bool] | None = None,
    ) -> Callable[[_R], _R]:
        """Register a rule for space-separated operators, such as `Erf com.microsoft:BiasGelu`.

        `fault` says what goes wrong if the provider is given a node that the rule would rewrite.
        Such a node is refused when the repair is off. There is no fault to name if the provider
        rejects the node itself, or errs only on rare values, which verification catches.
        `when` is a condition that several rules share.
        """

        def register(rewrite: _R) -> _R:
            arity = len(inspect.getfullargspec(rewrite).args) - 1
            rule = _Rule(rewrite, arity, when, description, fault)
            for operator in operators.split():
                self._rules[operator] = (*self._rules.get(operator, ()), rule)
            return rewrite

        return register

    def restrict(self, is_chosen: Callable[[ir.Node], bool]) -> Pass:
        """Make a pass that offers the rules only some nodes."""
        return Pass(self.name, lambda model, context: self._apply(model, context, is_chosen))

    def _apply(
        self,
        model: ir.Model,
        context: PassContext,
        is_chosen: Callable[[ir.Node], bool] = lambda _: True,
    ) -> bool:
        modified = False
        # The iteration also reaches the nodes that a replacement inserts.
        for node in model.graph:
            if _SHAPED not in node.meta:
                complete_shapes(model, node)
            for rule in self._list_rules(node) if is_chosen(node) else ():
                site = Site(model, node)
                try:
                    results = _attempt(rule, site)
                except Obstacle:
                    continue  # A later round may fold what is missing; `find_fault` is asked last.
                if results is not None:
                    self._record(site, rule, context)
                    site.replace(results)
                    modified = True
                    break
        return modified

    def _record(self, site: Site, rule: _Rule, context: PassContext) -> None:
        node = site.node
        earlier = node.meta.get(ADDED_BY, ())
        if self.name not in earlier:  # A repair reports once for a node of the source.
            context.report(node, rule.description)
        for added in site.nodes:
            added.meta[ADDED_BY] = {self.name, *earlier}
            if added.op_type == node.op_type:
                added.meta[_SETTLED] = {rule, *node.meta.get(_SETTLED, ())}

    def find_fault(self, model: ir.Model, node: ir.Node) -> Obstacle | None:
        """Find why a node that is still there after the repairs must not reach the provider."""
        for rule in self._list_rules(node):
            site = Site(model, node)
            try:
                if _attempt(rule, site) is not None:
                    remedy = f"Add {self.name!r} to `repairs`, or leave `repairs=True`."
                    if rule.fault:
                        return Obstacle(rule.fault, remedy)
                    node.meta.setdefault(REMEDY, remedy)
            except Obstacle as error:
                return error
            finally:
                site.discard()
        return None

    def covers(self, node: ir.Node) -> bool:
        """Whether any rule is for the node's operator."""
        return bool(self._list_rules(node))

    def _list_rules(self, node: ir.Node) -> Sequence[_Rule]:
        operator = f"{node.domain}:{node.op_type}" if node.domain else node.op_type
        rules = self._rules.get(operator, ()) + self._rules.get(ANY_OPERATOR, ())
        if not rules or all(0 in (get_shape(value) or ()) for value in node.outputs):
            return ()
        settled = node.meta.get(_SETTLED, ())
        return [rule for rule in rules if rule not in settled]


def inherit_history(copy: ir.Node, original: ir.Node) -> None:
    """Keep the rules that wrote a node from rewriting a copy of it."""
    copy.meta.update({k: original.meta[k] for k in (ADDED_BY, _SETTLED) if k in original.meta})


def _attempt(rule: _Rule, site: Site) -> Sequence[Tensor | None] | None:
    results = None
    try:
        if rule.when is None or rule.when(site):
            results = rule.rewrite(site, *site.inputs, *[None] * (rule.arity - len(site.inputs)))
    except NoMatchError:
        return None
    finally:
        if results is None:
            site.discard()
    return [results] if isinstance(results, Tensor) else results


def complete_shapes(model: ir.Model, node: ir.Node) -> None:
    """Infer shapes that were unknown behind an operator until a rule replaced it."""
    if all(not value.name or get_shape(value) is not None for value in node.outputs):
        node.meta[_SHAPED] = True
        return
    known = [(v, v.dtype, get_shape(v), v.const_value is None) for v in get_inputs(node)]
    if node.meta.get(_TRIED_WITH) != known:
        node.meta[_TRIED_WITH] = known
        # An invalid node is the provider's to reject.
        with contextlib.suppress(
            onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError
        ):
            infer_outputs(model, node)
