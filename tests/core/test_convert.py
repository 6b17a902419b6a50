import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt.api.converter.converter_config import InputTensorConfig, OutputTensorConfig
from tests.support.graphs import conv, normal, on_cpu, parse, quantized_conv


def shapes(model):
    return [tensor.shape for tensor in (*model.input_tensors, *model.output_tensors)]


def with_external_data(folder, seed=1):
    proto = parse(
        "g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=normal(64, 64, seed=seed)
    )
    (folder / "w.data").unlink(missing_ok=True)
    onnx.save(proto, folder / "big.onnx", save_as_external_data=True, location="w.data")
    return folder / "big.onnx"


def test_a_file_is_named_by_its_stem_and_a_proto_by_its_graph(tmp_path, x):
    onnx.save(conv(), tmp_path / "my model.v2.onnx")
    model = qairt.convert(tmp_path / "my model.v2.onnx")
    assert (model.name, model.graph_names) == ("my model.v2", ["my model.v2"])
    assert qairt.convert(conv()).name == "conv"
    assert_array_equal(model(x)["y"], on_cpu(conv(), {"x": x})["y"])
    assert qairt.compile(model)(x).run.verified.status == "passed"


def test_changed_external_data_is_converted_again(tmp_path):
    x = normal(1, 64)
    for seed in (1, 2):
        model = qairt.convert(with_external_data(tmp_path, seed))
        assert_allclose(model(x)["y"], x @ normal(64, 64, seed=seed), atol=1e-4)
    assert_allclose(model(x, backend="HTP")["y"], model(x)["y"], atol=0.05)


@pytest.mark.parametrize(
    "fields",
    [
        {"batch": 2},
        {"define_symbol": [("N", 2)]},
        {"input_tensor_config": [InputTensorConfig(name="x", shape=(2, 3, 8, 8))]},
    ],
)
def test_open_dimensions_are_fixed(fields):
    assert shapes(qairt.convert(conv("N"))) == [("N", 3, 8, 8), ("N", 4, 6, 6)]
    assert shapes(qairt.convert(conv("N"), **fields)) == [(2, 3, 8, 8), (2, 4, 6, 6)]


def test_batch_replaces_a_fixed_dimension():
    assert shapes(qairt.convert(conv(), batch=3)) == [(3, 3, 8, 8), (3, 4, 6, 6)]


def test_a_size_that_the_nodes_cannot_take_is_refused():
    proto = parse(
        "g (float[1,4] x) => (float[1,2] y) { flat = Reshape(x, to)  y = Gemm(flat, w) }",
        to=np.array([1, -1]),
        w=normal(4, 2),
    )
    with pytest.raises(ValueError, match=r"cannot take the inputs 'x' float32\[2, 4\].*Gemm"):
        qairt.convert(proto, batch=2)


def test_layouts_and_datatypes_are_the_callers(backend, x):
    model = qairt.convert(
        conv("N"),
        input_tensor_config=[
            InputTensorConfig(name="x", shape=(1, 8, 8, 3), layout="NHWC", datatype="uint8")
        ],
        output_tensor_config=[OutputTensorConfig(name="y", layout="NHWC", datatype="float16")],
    )
    pixels = (np.abs(x) * 4).astype(np.uint8)
    y = model(pixels.transpose(0, 2, 3, 1), backend=backend)["y"]
    expected = on_cpu(conv(), {"x": pixels.astype(np.float32)})["y"].transpose(0, 2, 3, 1)
    assert (y.dtype, model.input_tensors[0].layout) == (np.float16, "NHWC")
    assert_allclose(y, expected, atol=0.1)


def test_a_layout_that_the_model_has_already_adds_nothing():
    proto = parse(
        "g (float[1,8,8,3] x) => (float[1,4,6,6] y)"
        "{ t = Transpose<perm=[0,3,1,2]>(x)  y = Conv(t, w) }",
        w=normal(4, 3, 3, 3),
    )
    same = qairt.convert(proto, input_tensor_config=[InputTensorConfig(name="x", layout="NHWC")])
    other = qairt.convert(proto, input_tensor_config=[InputTensorConfig(name="x", layout="NCHW")])
    assert (shapes(same)[0], shapes(other)[0]) == ((1, 8, 8, 3), (1, 3, 8, 8))
    labelled = qairt.convert(proto, create_custom_io=True)
    assert [t.layout for t in (*labelled.input_tensors, *labelled.output_tensors)] == [
        "NHWC",
        "NCHW",
    ]


def test_io_config_is_read_and_explicit_configs_win(tmp_path):
    path = tmp_path / "io.yaml"
    path.write_text("input_tensor_config:\n- {name: x, shape: [5, 3, 8, 8]}\n")
    assert shapes(qairt.convert(conv("N"), io_config=path))[0] == (5, 3, 8, 8)
    explicit = [InputTensorConfig(name="x", shape=(2, 3, 8, 8))]
    assert shapes(qairt.convert(conv("N"), io_config=path, input_tensor_config=explicit))[0][0] == 2


def test_preserved_tensors_stay_floats_in_a_quantized_binary(x):
    plain = qairt.compile(qairt.convert(quantized_conv()))
    kept = qairt.compile(qairt.convert(quantized_conv(), preserve_io_datatype="all"))
    assert plain(x, use_native_output_data=True)["y"].dtype == np.uint8
    assert kept(x, use_native_output_data=True)["y"].dtype == np.float32
    assert_allclose(kept(x)["y"], plain(x)["y"], atol=0.3)


@pytest.mark.parametrize(("rate", "expected"), [(16000, [[0, 2]]), (8000, [[1, -2]])])
def test_constant_inputs_fold_their_branch(rate, expected):
    proto = parse(
        """g (float[1,2] x, int64 sr) => (float[1,2] y) { wide = Equal(sr, high)
          y = If<then_branch = a () => (float[1,2] r) { r = Relu(x) },
                 else_branch = b () => (float[1,2] n) { n = Neg(x) }>(wide) }""",
        high=np.int64(16000),
    )
    compiled = qairt.compile(qairt.convert(proto, constant_inputs={"sr": rate}))
    assert [tensor.name for tensor in compiled.input_tensors] == ["x"]
    assert_allclose(compiled(np.float32([[-1, 2]]))["y"], expected, atol=1e-2)


def test_shape_arithmetic_is_folded(tmp_path):
    proto = parse(
        "g (float[N,2,3] x) => (float[N,6] y) { s = Shape<end=1>(x)"
        "  to = Concat<axis=0>(s, rest)  y = Reshape(x, to) }",
        rest=np.array([-1]),
    )
    saved = qairt.convert(proto, batch=4).save(tmp_path / "folded.onnx")
    assert [node.op_type for node in onnx.load(saved).graph.node] == ["Reshape"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"define_symbol": [("n", 1)]}, "names 'n', which no input has. Did you mean 'N'"),
        ({"define_symbol": [("N", 1), ("N", 2)]}, "'N' more than once"),
        ({"define_symbol": [("N", 1)], "batch": 2}, "both 1 and 2"),
        ({"input_tensor_config": [{"name": "X"}]}, "not an input.*Did you mean 'x'"),
        ({"input_tensor_config": [{"name": "x", "shape": (1, 3)}]}, "Give 4 dimensions"),
        ({"input_tensor_config": [{"name": "x", "layout": "NF"}]}, "Layout NF has 2 axes"),
        ({"output_tensor_config": [{"name": "c"}]}, "not an output"),
        ({"constant_inputs": {"x": [1.0]}}, r"has the shape \[1\], but the model takes"),
        ({"samples": []}, "has no samples"),
        ({"bacth": 1}, "Did you mean 'batch'"),
    ],
)
def test_wrong_options_are_explained(fields, message):
    with pytest.raises(ValueError, match=message):
        qairt.convert(conv("N"), **fields)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Damaged file"),
        (conv().SerializeToString()[:200], "Damaged file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 a checkpoint", "zip archive"),
        (b"\x1c\x00\x00\x00TFL3", "TFLite"),
    ],
)
def test_a_file_that_is_no_model_is_explained(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(qairt.QairtError, match=message):
        qairt.convert(tmp_path / "m.onnx")


def test_a_missing_file_gets_its_neighbours_name(tmp_path):
    onnx.save(conv(), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=r"There is no file .*Did you mean 'model\.onnx'"):
        qairt.convert(tmp_path / "modle.onnx")


def test_missing_or_short_external_data_is_explained(tmp_path):
    path = with_external_data(tmp_path)
    with pytest.raises(ValueError, match="whose folder is unknown"):
        qairt.convert(onnx.load(path, load_external_data=False))
    (tmp_path / "w.data").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"Damaged file: .*w\.data has 5 bytes"):
        qairt.convert(path)
    (tmp_path / "w.data").unlink()
    with pytest.raises(ValueError, match=r"w\.data does not exist"):
        qairt.convert(path)


def test_a_branch_that_is_not_taken_need_not_fit_the_shapes():
    proto = parse(
        """g (float[1,N] x, bool wide) => (float[1,2] y) {
          y = If<then_branch = a () => (float[1,2] p) { p = MatMul(x, w8) },
                 else_branch = b () => (float[1,2] q) { q = MatMul(x, w4) }>(wide) }""",
        w8=np.ones((8, 2), np.float32),
        w4=np.ones((4, 2), np.float32),
    )
    model = qairt.convert(proto, define_symbol=[("N", 8)])
    assert_array_equal(model([np.ones((1, 8)), True])["y"], [[8, 8]])


@pytest.mark.parametrize("shape", ["[2, 4]", "2,4", "2x4", "(2, 4)", "'[2, 4]'"])
def test_io_config_takes_names_and_shapes_as_people_type_them(tmp_path, shape):
    graph = parse("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
    graph.graph.input[0].name = graph.graph.node[0].input[0] = "17"
    (tmp_path / "io.yaml").write_text(f"input_tensor_config:\n- name: 17\n  shape: {shape}\n")
    assert qairt.convert(graph, io_config=tmp_path / "io.yaml").input_tensors[0].shape == (2, 4)


def test_a_wrong_value_in_io_config_is_quoted_with_its_place(tmp_path):
    (tmp_path / "io.yaml").write_text("input_tensor_config: [{name: x, layout: NHWC.}]")
    with pytest.raises(
        qairt.QairtError, match=r"io\.yaml, input_tensor_config\.0\.layout is 'NHWC\.'"
    ):
        qairt.convert(conv(), io_config=tmp_path / "io.yaml")


def test_samples_can_be_a_folder(tmp_path, x):
    np.save(tmp_path / "one.npy", x)
    (sample,) = qairt.convert(conv(), samples=tmp_path)._model.list_samples()
    assert np.array_equal(sample["x"], x)
