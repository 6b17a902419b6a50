"""ONNX Runtime's fused operators, against its own kernels for them."""

import numpy as np
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

import qairt
from qairt._compiler.conversion import load_graph
from qairt._core.errors import CompileError
from tests.dialects.files import (
    assert_close,
    assert_runs_on_npu,
    in_microsoft_domain,
    list_operators,
    quantize_dynamically,
    run_normalized,
)
from tests.operators.building import ints, model_of
from tests.support.graphs import normal, on_cpu, sqnr_db

_ANGLES = np.arange(16, dtype=np.float32)[:, None] * 0.5 ** np.arange(8, dtype=np.float32)
_WEIGHTS = {
    "cos": np.cos(_ANGLES),
    "sin": np.sin(_ANGLES),
    "sink": normal(4, seed=7),
}


def group_query(settings="", extra="", new=3, past=0, lengths=(3,), total=3, packed=False):
    """Four heads of queries share two of keys. `lengths` count the old and the new tokens."""
    batch = len(lengths)
    inputs = {"q": normal(batch, new, 128 if packed else 64)}
    if not packed:
        inputs |= {"k": normal(batch, new, 32, seed=1), "v": normal(batch, new, 32, seed=2)}
    inputs |= {name: normal(batch, 2, past, 16, seed=n) for n, name in enumerate(("pk", "pv"))}
    inputs |= {"last": ints(*lengths, dtype="i4") - 1, "total": np.array(total, np.int32)}
    if "at" in extra:
        inputs["at"] = ints([9])
    if "bias" in extra:
        inputs["bias"] = normal(1, 4, new, total)
    body = (
        f"y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{settings}>"
        f"(q, {', ' if packed else 'k, v'}, pk, pv, last, total{extra})"
    )
    return model_of(body, inputs, "y, nk, nv", **_WEIGHTS), inputs


_ROTARY, _STEP = (", do_rotary=1", ", cos, sin"), {"new": 1, "past": 4, "lengths": (5,), "total": 5}
GROUP_QUERY = {
    "prompt": group_query(*_ROTARY),
    "step": group_query(*_ROTARY, **_STEP),
    "ragged steps in a fixed cache": group_query(*_ROTARY, 1, 8, (3, 6), 6),
    "chunk": group_query(", do_rotary=1, rotary_interleaved=1", _ROTARY[1], 3, 8, (5,), 5),
    "packed": group_query(", scale=0.5, softcap=2.0", packed=True, **_STEP),
    "window": group_query(", local_window_size=2", new=5, lengths=(5,), total=5),
    "positions": group_query(_ROTARY[0], ", cos, sin, at", **_STEP),
    "bias": group_query("", ", , , , bias", 1, 8, (5,), 5),
    "sink": group_query("", ", , , , , sink", **_STEP),
    "smooth": group_query(", smooth_softmax=1"),
    "both ways": group_query(", causal=0"),
}


@pytest.mark.parametrize("name", GROUP_QUERY)
def test_group_query_attention_keeps_its_meaning(name):
    proto, inputs = GROUP_QUERY[name]
    assert_close(on_cpu(proto, inputs), run_normalized(proto, inputs), 100)


@pytest.mark.parametrize("name", ["prompt", "ragged steps in a fixed cache", "sink"])
def test_group_query_attention_runs_on_the_npu(name):
    assert_runs_on_npu(*GROUP_QUERY[name], 50)


def test_a_cache_of_open_length_grows_with_each_call():
    proto = in_microsoft_domain(
        """g (float[1,n,128] q, float[1,2,p,16] pk, float[1,2,p,16] pv, int32[1] last, int32 total)
            => (float[1,n,64] y, float[1,2,t,16] nk, float[1,2,t,16] nv) {
            y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                q, , , pk, pv, last, total) }"""
    )
    for options in ({}, _STEP):
        assert_runs_on_npu(proto, group_query(packed=True, **options)[1], 50)


def test_a_decoder_in_float16_with_4_bit_weights_runs_on_the_npu():
    source = in_microsoft_domain(
        """g (int64[b,n] t, int64[b,all] m, float[b,2,p,16] pk, float[b,2,p,16] pv)
            => (float[b,n,64] y, float[b,2,all,16] nk, float[b,2,all,16] nv) {
            count = ReduceSum(m, axes)  less = Sub(count, one)  last = Cast<to=6>(less)
            shape = Shape(m)  length = Gather(shape, one)  total = Cast<to=6>(length)
            e = Gather(table, t)  h = SimplifiedLayerNormalization<axis=-1>(e, g)  q = MatMul(h, w)
            a, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
                q, , , pk, pv, last, total, cos, sin)
            y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(e, a, g) }""",
        14,
        axes=ints(1),
        one=np.int64(1),
        table=normal(32, 64),
        g=1 + normal(64) / 9,
        w=normal(64, 128) / 8,
        cos=_WEIGHTS["cos"],
        sin=_WEIGHTS["sin"],
    )
    quantizer = MatMulNBitsQuantizer(convert_float_to_float16(source), block_size=32)
    quantizer.process()
    for new, past in ((4, 0), (1, 4)):
        cache = normal(1, 2, past, 16).astype(np.float16)
        inputs = {"t": np.arange(new)[None], "m": np.ones((1, new + past), np.int64)}
        assert_runs_on_npu(quantizer.model.model, inputs | {"pk": cache, "pv": -cache}, 45)


def encoder():
    """One layer of BERT as the transformer optimizer leaves it, with open batch and length."""
    return in_microsoft_domain(
        """bert (int32[b,n] t, int32[b,n] m) => (float[b,n,32] y) {
            e, count = com.microsoft.EmbedLayerNormalization(t, , words, places, , g, c, m)
            a = com.microsoft.Attention<num_heads=2>(e, qkv, bias, count)
            s = com.microsoft.SkipLayerNormalization(a, e, g, c, c)
            f = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(s, w)
            y = com.microsoft.BiasGelu(f, c) }""",
        12,
        words=normal(20, 32, seed=1),
        places=normal(8, 32, seed=2),
        g=1 + normal(32) / 4,
        c=normal(32, seed=3) / 4,
        qkv=normal(32, 96) / 6,
        bias=normal(96) / 4,
        w=normal(32, 32, seed=4) / 3,
    )


SENTENCES = {
    "t": ints([3, 19, 7, 1, 0], [5, 2, 0, 0, 0], dtype="i4"),
    "m": ints([1, 1, 1, 1, 0], [1, 1, 0, 0, 0], dtype="i4"),
}


def test_an_encoder_of_open_sizes_is_plain_before_it_is_specialized():
    proto = encoder()
    graph = load_graph(qairt.convert(proto)._model).graph
    assert {node.op_type for node in graph if node.domain} == {"Gelu"}
    repairs = assert_runs_on_npu(proto, SENTENCES, 50)
    assert {r.node for r in repairs} == {node.name for node in proto.graph.node}

    config = qairt.CalibrationConfig(dataset=[SENTENCES], act_precision=16)
    with qairt.convert(proto, calibration_config=config) as model:
        assert not model.quantization_report["float_nodes"]
        assert sqnr_db(on_cpu(proto, SENTENCES)["y"], model(SENTENCES, backend="HTP")["y"]) > 30


def test_a_fused_encoder_that_was_then_quantized_runs_on_the_npu(tmp_path):
    options = {"extra_options": {"DefaultTensorType": 1}, "reduce_range": True}
    proto = quantize_dynamically(encoder(), tmp_path, **options)
    assert {"QAttention", "QEmbedLayerNormalization"} <= list_operators(proto)
    assert_runs_on_npu(proto, SENTENCES, 30)


def test_a_mask_may_give_where_keys_end_and_start():
    inputs = {"x": normal(2, 4, 8), "m": ints(4, 3, 1, 0, dtype="i4")}
    body = "y = com.microsoft.Attention<num_heads=2>(x, w, b, m)"
    proto = model_of(body, inputs, w=normal(8, 24), b=normal(24))
    assert_close(on_cpu(proto, inputs), run_normalized(proto, inputs), 100)


@pytest.mark.parametrize(
    ("signature", "packed", "taken"),
    [("float[1,3,2,3,4] p", "p", 3), ("float[1,3,8] q, float[1,3,2,2,4] p", "q, p", 2)],
)
def test_packed_inputs_equal_separate_ones(signature, packed, taken):
    inputs = {"q": normal(1, 3, 8, seed=1), "p": normal(1, 3, 2, taken, 4)}
    parts = [inputs["q"], *(inputs["p"][:, :, :, n].reshape(1, 3, 8) for n in range(taken))]
    separate = dict(zip("qkv", parts[-3:], strict=True))
    body = "y = com.microsoft.MultiHeadAttention<num_heads=2>({})"
    expected = on_cpu(model_of(body.format("q, k, v"), separate), separate)
    proto = in_microsoft_domain(f"g ({signature}) => (float[1,3,8] y) {{ {body.format(packed)} }}")
    assert_close(expected, run_normalized(proto, inputs), 100)


@pytest.mark.parametrize(
    ("node", "named"),
    [
        ("y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w)", "attribute do_rotary=1"),
        ("y = com.microsoft.Attention<num_heads=2>(x, w, , , , , n)", "the input 'n'"),
        ("y = com.microsoft.QuickGelu<novel=3>(x)", "attribute novel=3"),
        (
            "s, y = com.microsoft.SkipLayerNormalization(x, x, g)",
            "its mean or its deviation as an output",
        ),
    ],
)
def test_what_a_rule_does_not_implement_is_refused_by_name(node, named):
    proto = in_microsoft_domain(
        f"g (float[1,3,8] x) => (float[1,3,8] y) {{ {node} }}",
        w=normal(8, 24),
        g=normal(8),
        n=np.int32(0),
    )
    with pytest.raises(CompileError, match=f"{named}.*as exported"):
        qairt.compile(qairt.convert(proto))
