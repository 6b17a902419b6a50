"""Runs a trial of a quantization on the NPU of this machine, which may be the emulator."""

import contextlib
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from qairt._backends.options import RunOptions
from qairt._compiler.conversion import Rewritten, derive
from qairt._compiler.source import Source
from qairt._core.backends import HTP
from qairt._core.tensors import Values
from qairt._graph.passes import PassContext
from qairt._runtime.executor import Executor
from qairt._targets.local import LOCAL

# What the NPU cannot run is for `compile` to refuse, or for the host.
_OPTIONS = RunOptions(backend=HTP, allow_cpu_fallback=True, verify="off")


def run_on_npu(
    source: Source,
    request: object,
    context: PassContext,
    key: object,
    trial: ir.Model,
    samples: Sequence[Values],
) -> Iterator[Values]:
    """Run a quantized form of `source`, which `request` and `key` together identify."""

    def rewrite(_: ir.Model, own: PassContext) -> Rewritten:
        own.renamed.update(context.renamed)
        return trial, {}

    with contextlib.closing(Executor(derive(source, (request, key), rewrite))) as npu:
        dispatcher = npu.load(None, _OPTIONS, LOCAL)
        for sample in samples:
            yield npu.run(dispatcher, dict(sample), _OPTIONS).outputs or {}
