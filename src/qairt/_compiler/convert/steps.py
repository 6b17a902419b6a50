"""The steps of conversion, from the user's graph to the one that everything else starts from."""

import onnx_ir as ir

from qairt._compiler.convert import shapes, tensor_forms
from qairt._compiler.dialects.normalization import normalize_operators
from qairt._compiler.request import ConvertOptions
from qairt._core.errors import ArgumentError
from qairt._core.tensors import format_shape
from qairt._frontends.onnx_reader import require_within_limits
from qairt._graph.graphs import TensorNotes, get_name, infer_shapes, tidy
from qairt._graph.passes import Pass, PassContext, run_passes
from qairt._graph.simplify import simplify


def convert_graph(
    model: ir.Model, options: ConvertOptions, origin: str, context: PassContext
) -> None:
    graph = model.graph
    inputs = [
        (shapes.require_named(list(graph.inputs), r.name, "input", "input_tensor_config"), r)
        for r in options.inputs
    ]
    for request in options.outputs:
        shapes.require_named(list(graph.outputs), request.name, "output", "output_tensor_config")
    for name in options.preserved or ():
        tensors = [*graph.inputs, *graph.outputs]
        shapes.require_named(tensors, name, "input or output", "preserve_io_datatype")

    wanted: dict[str, shapes.Shape] = {}
    for value, request in inputs:
        if request.name in options.constants:
            raise ArgumentError(
                f"Input {request.name!r} is in both constant_inputs and input_tensor_config. "
                "Leave it out of one."
            )
        if request.shape is not None:
            if request.layout and len(request.layout) != len(request.shape):
                raise ArgumentError(
                    f"Input {request.name!r} is given the layout {request.layout} and the shape "
                    f"{format_shape(request.shape)}. Give both with the same number of axes."
                )
            order = tensor_forms.find_axis_order(value, request.layout) or range(len(request.shape))
            wanted[request.name] = tuple(request.shape[axis] for axis in order)

    before = [value.shape for value in graph.inputs]
    declared = shapes.fix_shapes(model, options.batch, dict(options.symbols), wanted)
    resized = before != [value.shape for value in graph.inputs]
    shapes.freeze_inputs(model, options.constants)
    require_within_limits(model, origin)
    run_passes(model, [Pass("simplify", _simplify)], context)
    normalize_operators(model, context)
    if resized:
        shapes.require_consistent(model)
    for value in graph.outputs:
        if value.shape is None and (shape := declared.get(get_name(value))) is not None:
            value.shape = ir.Shape(shape)
    require_within_limits(model, origin)

    outputs = {get_name(value): value for value in graph.outputs}
    for value, request in inputs:
        tensor_forms.adapt_input(model, value, request)
    for request in options.outputs:
        tensor_forms.adapt_output(model, outputs[request.name], request)
    if options.inputs or options.outputs:
        tidy(model)
    _take_notes(model, options)


def _simplify(model: ir.Model, _: PassContext) -> bool:
    declared = [value.type for value in model.graph.outputs]
    simplify(model)
    # Folding forgets the type of what follows an operator that it does not know.
    for value, own in zip(model.graph.outputs, declared, strict=True):
        value.type = value.type or own
    if any(value.type is None or value.shape is None for value in model.graph.outputs):
        infer_shapes(model)
    return True


def _take_notes(model: ir.Model, options: ConvertOptions) -> None:
    notes = TensorNotes.of(model)
    tensors = [*model.graph.inputs, *model.graph.outputs]
    if options.label_layouts:
        for value in tensors:
            if layout := tensor_forms.infer_layout(value, len(value.shape or ())):
                notes.layouts.setdefault(get_name(value), layout)
    requests = (*options.inputs, *options.outputs)
    notes.layouts.update({request.name: request.layout for request in requests if request.layout})
    notes.optional.extend(request.name for request in options.outputs if request.optional)
    notes.preserved.extend(
        map(get_name, tensors) if options.preserved is None else options.preserved
    )
    if options.half_boundary:
        notes.half.extend(name for name in map(get_name, tensors) if name not in notes.preserved)
    notes.store_in(model)
