import pytest

import qairt
from qairt._compiler.dialects.fused import FUSED
from qairt._compiler.dialects.normalization import DIALECTS
from qairt._compiler.legalize.registry import STAGES, list_repair_names
from qairt._core.errors import CompileError
from tests.operators.building import assert_agrees, evaluate, repaired
from tests.operators.cases import CASES
from tests.support.graphs import on_cpu

UNREPAIRED = qairt.CompileConfig(backend="HTP", repairs=False)
# TopK's repair undoes the NPU's order of equal values, which is not the CPU's.
UNTIED = {name: case for name, case in CASES.items() if ":tied-" not in name}


@pytest.mark.parametrize("case", UNTIED.values(), ids=UNTIED)
def test_the_repaired_graph_computes_the_same_on_cpu(case):
    source = case.model()
    expected = on_cpu(source, case.inputs)
    model, context = repaired(source)
    assert case.repair in {applied.repair for applied in context.applied}
    assert not context.rejected
    assert_agrees(evaluate(model, case.inputs, expected), expected, 1e-4)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_is_right_on_the_npu_and_not_without_repairs(case):
    source = case.model()
    expected = on_cpu(source, case.inputs)
    with qairt.convert(source) as model:
        result = model(case.inputs, backend="HTP", verify="off")
        assert not result.run.cpu_nodes
        assert_agrees(dict(result), expected, 1e-2)
        if case.without == "refused":
            with pytest.raises(CompileError, match="cannot run on"):
                qairt.compile(model, config=UNREPAIRED)
        elif case.without == "wrong":
            with qairt.compile(model, config=UNREPAIRED) as compiled:
                unrepaired = dict(compiled(case.inputs, verify="off"))
            with pytest.raises(AssertionError, match="Not equal to tolerance"):
                assert_agrees(unrepaired, expected, 1e-2)


def test_every_operator_repair_has_cases():
    # The others have theirs in tests/numerics and tests/quantization/test_npu_faults.py.
    others = {step.name for stage in ("fuse", "rescale") for step in STAGES[stage].passes}
    others |= {"fit-quantized-ranges", "rewrite-quantized"}
    # And these in tests/dialects.
    others |= {step.name for step in DIALECTS if step is not FUSED} | {"keep-integer-weights"}
    others |= {"unsign-activations"}
    tested = {case.repair for case in CASES.values()}
    assert set(list_repair_names()) - others == tested
