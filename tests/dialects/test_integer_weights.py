"""Files that are quantized dynamically, or only in their weights."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import qairt
from qairt._compiler.lower.lowering import lower
from qairt._compiler.request import CompileOptions
from qairt._core.chips import require_chip
from tests.dialects.files import (
    OLD_CHIP,
    assert_close,
    assert_runs_on_npu,
    in_microsoft_domain,
    list_operators,
    mlp,
    optimize,
    quantize_dynamically,
    run_normalized,
)
from tests.operators.building import ints
from tests.support.graphs import normal, on_cpu, parse, sqnr_db

X = {"x": normal(4, 64)}
TOKENS = {"t": ints([3, 0, 63, 17])}
RANDOM = np.random.default_rng(0)
SMALL = qairt.CompileConfig(backend="HTP", keep_integer_weights=True)


def embedding(rows=64, width=64):
    return parse(
        f"embedding (int64[1,4] t) => (float[1,4,{width}] y)"
        "{ e = Gather(table, t)  y = MatMul(e, w) }",
        table=normal(rows, width, seed=1),
        w=normal(width, width, seed=2) / 8,
    )


_DYNAMIC = {
    "MatMulInteger": (mlp(batch="n"), X),
    "ConvInteger": (
        parse(
            "g (float[1,4,8,8] x) => (float[1,6,3,3] y)"
            "{ y = Conv<group=2, strides=[2,2]>(x, w, b) }",
            w=normal(6, 2, 3, 3),
            b=normal(6),
        ),
        {"x": normal(1, 4, 8, 8)},
    ),
    "Gather": (embedding(), TOKENS),
    "DynamicQuantizeLSTM": (
        parse(
            "g (float[3,1,8] x) => (float[3,2,1,4] y)"
            '{ y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, b) }',
            w=normal(2, 16, 8) / 3,
            r=normal(2, 16, 4, seed=1) / 3,
            b=normal(2, 32),
        ),
        {"x": normal(3, 1, 8)},
    ),
    "DynamicQuantizeLinear": (
        parse(
            "g (float[4,64] x) => (float[4,4] y){ r = Relu(x)  t = Transpose(r)  y = MatMul(x, t) }"
        ),
        X,
    ),
}


@pytest.mark.parametrize("kind", _DYNAMIC)
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_runs_on_the_npu(kind, per_channel, tmp_path):
    source, inputs = _DYNAMIC[kind]
    options = {
        "per_channel": per_channel,
        "weight_type": QuantType.QUInt8 if kind == "ConvInteger" else QuantType.QInt8,
        "extra_options": {"MatMulConstBOnly": False},
        # Some CPUs saturate on the full range.
        "reduce_range": True,
    }
    proto = quantize_dynamically(source, tmp_path, **options)
    assert kind in list_operators(proto)
    repairs = assert_runs_on_npu(proto, inputs, 33)
    assert {r.node for r in repairs} <= {node.name for node in proto.graph.node}
    fused = optimize(proto, tmp_path)
    assert_close(on_cpu(fused, inputs), run_normalized(fused, inputs), 33)


def test_the_cpu_and_a_saved_file_give_the_files_own_result(tmp_path):
    proto = quantize_dynamically(mlp(batch="n"), tmp_path)
    expected = on_cpu(proto, X)["y"]
    model = qairt.convert(proto)
    np.testing.assert_array_equal(model(X, backend="CPU")["y"], expected)
    model.save(tmp_path / "saved.onnx")
    assert "MatMulInteger" in list_operators(onnx.load(tmp_path / "saved.onnx"))
    verdict = model(X, backend="HTP").run.verified
    assert verdict.reason.endswith("of the file's weights, with activations unrounded")


def test_repairs_name_the_files_nodes_and_need_no_option(tmp_path):
    proto = quantize_dynamically(mlp(), tmp_path)
    model = qairt.convert(proto)
    products = {node.name for node in proto.graph.node if node.op_type == "MatMulInteger"}
    configs = [qairt.CompileConfig(backend="HTP", repairs=r) for r in (False, ["expand-weights"])]
    for each in (qairt.check(model), *(qairt.compile(model, config=c) for c in configs)):
        named = {r.node for r in each.repairs if r.repair == "drop-dynamic-quantization"}
        assert products <= named <= {node.name for node in proto.graph.node}
    comparison = qairt.compare(model, X)
    assert "quantized dynamically" in comparison.notes[0]
    layers = {layer.name for layer in comparison.layers}
    assert "Relu_r" in layers <= {node.name for node in proto.graph.node}


def test_the_branches_of_a_merged_model_run_on_the_npu(tmp_path):
    source = parse(
        """g (float[4,64] x, bool c) => (float[4,64] y) { y = If(c) <
            then_branch = a () => (float[4,64] p) { p = MatMul(x, u) },
            else_branch = b () => (float[4,64] q) { q = Neg(x) }> }""",
        u=normal(64, 64),
    )
    options = {"extra_options": {"EnableSubgraph": True}, "reduce_range": True}
    proto = quantize_dynamically(source, tmp_path, **options)
    assert b"MatMulInteger" in proto.SerializeToString()
    assert_runs_on_npu(proto, X | {"c": np.array(True)}, 33)


def quantize_blocks(source, config):
    quantizer = nbits.MatMulNBitsQuantizer(source, algo_config=config)
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block", "symmetric"), [(16, True), (32, False), (128, False)])
def test_blocks_are_unpacked_exactly(bits, block, symmetric):
    config = nbits.DefaultWeightOnlyQuantConfig(block, symmetric, bits=bits)
    proto, inputs = quantize_blocks(mlp(width=80), config), {"x": normal(4, 80)}
    assert "MatMulNBits" in list_operators(proto)
    assert_close(on_cpu(proto, inputs), run_normalized(proto, inputs), 100)


@pytest.mark.parametrize("form", [QuantFormat.QOperator, QuantFormat.QDQ])
@pytest.mark.parametrize("symmetric", [True, False])
def test_4_bit_tables_and_products_run_on_the_npu(form, symmetric):
    kinds = ("MatMul",) if form == QuantFormat.QDQ else ("MatMul", "Gather")
    config = nbits.DefaultWeightOnlyQuantConfig(32, symmetric, None, form, kinds)
    proto = quantize_blocks(embedding(), config)
    assert list_operators(proto) & {"GatherBlockQuantized", "DequantizeLinear"}
    assert_close(on_cpu(proto, TOKENS), run_normalized(proto, TOKENS), 40)
    assert "expand-weights" in {r.repair for r in assert_runs_on_npu(proto, TOKENS, 40)}


@pytest.mark.parametrize(
    "node",
    [
        "MatMulNBits<K=64, N=8, bits=4, block_size=32>(x, b, s, f, , bias)",
        "MatMulNBits<K=64, N=8, bits=4, block_size=32>(x, b, s, , groups)",
        "GatherBlockQuantized<block_size=32, bits=4>(rows, i, s, z)",
        "GatherBlockQuantized<block_size=16, bits=8>(rows, i, s)",
    ],
)
def test_other_forms_of_blocks_are_unpacked_exactly(node):
    packed = RANDOM.integers(0, 256, (8, 2, 16), np.uint8)
    proto = in_microsoft_domain(
        f"g (float[4,64] x, int64[2] i) => (float[] y) {{ y = com.microsoft.{node} }}",
        b=packed,
        rows=packed.reshape(8, 32),
        s=normal(8, 2),
        f=normal(8, 2, seed=1) + 8,
        z=packed[:, :1, 0].copy(),
        bias=normal(8),
        groups=RANDOM.permutation(64).astype(np.int32) % 2,
    )
    inputs = X | {"i": ints(7, 2)}
    assert_close(on_cpu(proto, inputs), run_normalized(proto, inputs), 100)


@pytest.mark.parametrize("levels", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_4_bit_floats_are_unpacked_exactly(levels):
    quantizer = MatMulBnb4Quantizer(mlp(), levels, 32)
    quantizer.process()
    proto = quantizer.model.model
    assert "MatMulBnb4" in list_operators(proto)
    assert_close(on_cpu(proto, X), run_normalized(proto, X), 100)


def by_channel(width, dtype=np.int8, rounded=False):
    stored = RANDOM.integers(-7 if dtype != np.int8 else -127, 8, (width, width))
    scales = RANDOM.uniform(0.001, 0.002, width).astype(np.float32)
    first = "q = QuantizeLinear<axis=1>(w, s, z)" if rounded else "q = Identity(w)"
    return parse(
        f"g (float[4,{width}] x) => (float[4,{width}] y)"
        f"{{ {first}  d = DequantizeLinear<axis=1>(q, s, z)  y = MatMul(x, d) }}",
        w=(stored + 0.3).astype(np.float32) * scales if rounded else stored.astype(dtype),
        s=scales,
        z=np.zeros(width, dtype),
    )


@pytest.mark.parametrize("options", [{}, {"rounded": True}, {"dtype": ml_dtypes.int4}], ids=str)
def test_weights_with_a_scale_for_each_channel_run_on_the_npu(options):
    proto = by_channel(64, **options)
    # Stock ONNX Runtime rounds the activations of such a product too.
    assert_runs_on_npu(proto, X, 35)


def test_a_weight_only_model_is_a_float_model():
    proto = by_channel(64)
    model = qairt.convert(proto)
    assert not model.quantized
    with pytest.raises(qairt.QairtError, match="no floating point: quantize"):
        qairt.compile(model, config=OLD_CHIP)
    calibrated = qairt.convert(proto, calibration_config=qairt.CalibrationConfig(dataset=[X]))
    with qairt.compile(calibrated, config=OLD_CHIP) as compiled:
        assert sqnr_db(on_cpu(proto, X)["y"], compiled(X)["y"]) > 25


@pytest.mark.parametrize("per_channel", [False, True])
def test_8_bit_weights_stay_small_and_right_at_any_magnitude(per_channel, tmp_path):
    proto = quantize_dynamically(mlp(width=512), tmp_path, per_channel=per_channel)
    x = normal(4, 512) * np.float32([[0], [0.01], [1], [1000]])
    x[2, 5] = 300
    expected = run_normalized(proto, {"x": x})["y"]
    with qairt.compile(qairt.convert(proto), config=SMALL) as compiled:
        compiled.save(tmp_path / "m.bin")
        assert (tmp_path / "m.bin").stat().st_size < 1.3 * 2 * 512 * 512
        assert min(map(sqnr_db, expected, compiled({"x": x})["y"])) > 50


def test_8_bit_matrices_cost_no_time_unless_they_are_to_stay_small(tmp_path):
    model = qairt.convert(quantize_dynamically(mlp(width=512), tmp_path))
    floats, default = qairt.estimate(mlp(width=512)), qairt.estimate(model)
    assert default.latency <= 1.05 * floats.latency < qairt.estimate(model, config=SMALL).latency


def test_an_8_bit_table_stays_small(tmp_path):
    proto = quantize_dynamically(embedding(rows=8192), tmp_path)
    with qairt.compile(qairt.convert(proto)) as compiled:
        compiled.save(tmp_path / "m.bin")
        assert (tmp_path / "m.bin").stat().st_size < 1.3 * 8192 * 64
        assert_close(on_cpu(proto, TOKENS), dict(compiled(TOKENS)), 50)


def test_a_guards_watches_leave_the_integers_small(tmp_path):
    source = qairt.convert(quantize_dynamically(mlp(width=512), tmp_path))._model
    lowered = lower(
        source,
        CompileOptions(require_chip("SM8650"), watch=True, keep_integer_weights=True),
        tmp_path,
    )
    assert lowered.range_proof is not None
    assert lowered.path.stat().st_size < 1.3 * 2 * 512 * 512


def test_columns_of_very_different_sizes_are_each_right(tmp_path):
    weights = normal(512, 256) * np.float32([1, 1e-2, 1e-6, 0] * 64)
    dense = parse("g (float[1,512] x) => (float[1,256] y) { y = MatMul(x, w) }", w=weights)
    proto, x = quantize_dynamically(dense, tmp_path, per_channel=True), normal(1, 512, seed=1)
    compiled = qairt.compile(qairt.convert(proto), config=SMALL)
    assert "keep-integer-weights" in [repair.repair for repair in compiled.repairs]
    expected, actual = run_normalized(proto, {"x": x})["y"], compiled(x)["y"]
    assert sqnr_db(expected[:, 1::4], actual[:, 1::4]) > 50
    assert np.abs(actual[:, 2::4]).max() < 1e-3
