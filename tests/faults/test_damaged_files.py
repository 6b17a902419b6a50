import json
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import qairt
from qairt._formats.manifest import Manifest, _digest
from tests.support.graphs import conv, normal, parse
from tests.support.processes import run_python

X = normal(1, 3, 8, 8)


def damaged(data, seed):
    chance, copy = random.Random(seed), bytearray(data)
    start = chance.randrange(len(data))
    if seed % 5 == 0:
        return data[:start]
    if seed % 5 == 1:
        copy[start : start + 64] = chance.randbytes(64)
        return bytes(copy)
    # Most of a small binary is padding, where a flip would prove nothing.
    used = [index for index, byte in enumerate(data) if byte]
    for index in chance.sample(used, (1, 4, 12)[seed % 5 - 2]):
        copy[index] ^= chance.randrange(1, 256)
    return bytes(copy)


@pytest.mark.parametrize("name", ["conv.bin", "conv.dlc"])
def test_with_its_manifest_no_damaged_file_gets_through(saved, tmp_path, cache_dir, name):
    shutil.copy(saved / f"{name}.json", tmp_path)
    for seed in range(250):
        (tmp_path / name).write_bytes(damaged((saved / name).read_bytes(), seed))
        with pytest.raises(qairt.QairtError, match=r"Damaged file: .* does not match the checksum"):
            qairt.load(tmp_path / name)


@pytest.mark.parametrize("name", ["conv.bin", "conv.dlc"])
def test_without_its_manifest_a_damaged_file_harms_only_the_worker(
    saved, tmp_path, cache_dir, name
):
    refused = 0
    for seed in range(250):
        (tmp_path / name).write_bytes(damaged((saved / name).read_bytes(), seed))
        try:
            with qairt.load(tmp_path / name) as model:
                model(X, timeout=20)
        except qairt.QairtError:
            refused += 1
    assert refused >= 50
    assert qairt.load(saved / name)(X)["y"].max() > 1


def test_half_a_binary_is_called_damaged(saved, tmp_path):
    data = (saved / "conv.bin").read_bytes()
    for content in (data[: len(data) // 2], b""):
        (tmp_path / "half.bin").write_bytes(content)
        with pytest.raises(qairt.QairtError, match="Damaged file"):
            qairt.load(tmp_path / "half.bin")(X)


def test_a_damaged_ep_context_model_gives_no_wrong_output(saved, tmp_path):
    compiled = qairt.load(saved / "conv.bin")
    data, expected, refused = compiled.save(tmp_path / "m.onnx").read_bytes(), compiled(X)["y"], 0
    for seed in range(40):
        (tmp_path / "m.onnx").write_bytes(damaged(data, seed))
        try:
            assert_array_equal(qairt.load(tmp_path / "m.onnx")(X)["y"], expected)
        except qairt.QairtError:
            refused += 1
    assert refused > 30


def test_a_damaged_onnx_model_is_an_error_of_ours(tmp_path, cache_dir):
    data, refused = conv().SerializeToString(), 0
    for seed in range(150):
        (tmp_path / "m.onnx").write_bytes(damaged(data, seed))
        try:
            qairt.load(tmp_path / "m.onnx")(X)
        except qairt.QairtError:
            refused += 1
    assert refused > 50


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.data(), JSON)
def test_any_edit_of_a_manifest_is_refused_or_understood(saved, data, value):
    original = json.loads((saved / "conv.bin.json").read_text())
    part = fields = json.loads(json.dumps(original))
    while True:
        key = data.draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if not (isinstance(part[key], dict | list) and part[key] and data.draw(st.integers(0, 4))):
            break
        part = part[key]
    part[key] = value
    if json.dumps(fields) != json.dumps(original):
        with pytest.raises(qairt.QairtError):
            Manifest.from_text(json.dumps(fields), "m")
    del fields["manifest_sha256"]
    try:
        resealed = Manifest.from_text(
            json.dumps(fields | {"manifest_sha256": _digest(fields)}), "m"
        )
    except qairt.QairtError:
        return
    assert resealed.graphs


def test_a_manifest_from_a_later_release_says_to_upgrade(saved):
    fields = json.loads((saved / "conv.bin.json").read_text()) | {"format_version": 3}
    with pytest.raises(qairt.QairtError, match="format version 3.*Upgrade open-qairt"):
        Manifest.from_text(json.dumps(fields), "m")


@pytest.mark.parametrize("location", ["../secret", "{outside}/secret", "link", "..\\secret"])
@pytest.mark.parametrize("kind", ["external data", "EPContext"])
def test_a_path_out_of_the_models_folder_is_refused(tmp_path, kind, location):
    (tmp_path / "model").mkdir()
    (tmp_path / "secret").write_bytes(bytes(4096))
    (tmp_path / "model" / "link").symlink_to(tmp_path / "secret")
    proto, location = conv(), location.format(outside=tmp_path)
    if kind == "EPContext":
        fields = {"embed_mode": 0, "ep_cache_context": location, "source": "QNNExecutionProvider"}
        proto.graph.ClearField("node")
        node = onnx.helper.make_node("EPContext", ["x"], ["y"], domain="com.microsoft", **fields)
        proto.graph.node.append(node)
    else:
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
        proto.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model" / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match="outside its folder"):
        qairt.load(tmp_path / "model" / "m.onnx")


def test_a_hubs_links_into_one_folder_are_followed(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(conv(), blobs / "m", save_as_external_data=True, location="w.data", size_threshold=0)
    (tmp_path / "m.onnx").symlink_to(blobs / "m")
    (tmp_path / "w.data").symlink_to((blobs / "w.data").rename(blobs / "hash"))
    assert_array_equal(qairt.load(tmp_path / "m.onnx")(X)["y"], qairt.convert(conv())(X)["y"])


def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    huge = np.array([10**6, 10**6])
    models = {
        "input": parse("g (float[1000000,1000000] x) => (float[1000000,1000000] y) { y = Neg(x) }"),
        "expand": parse(
            "g (float[1] x) => (float[A,B] y) { z = Expand(one, s)  y = Add(x, z) }",
            one=np.float32(1),
            s=huge,
        ),
        "fill": parse(
            "g (float[1] x) => (float[A,B] y) { z = ConstantOfShape(s)  y = Add(x, z) }", s=huge
        ),
        "range": parse(
            "g (int64[1] x) => (int64[A] y) { z = Range(a, b, a)  y = Add(x, z) }",
            a=np.int64(1),
            b=np.int64(10**12),
        ),
        "open": conv("N"),
    }
    for name, proto in models.items():
        onnx.save(proto, tmp_path / f"{name}.onnx")
    script = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        for name in sys.argv[1:]:
            try:
                qairt.convert(f"{name}.onnx", **({"batch": 10**12} if name == "open" else {}))
            except qairt.QairtError as error:
                print(error)
    """
    lines = run_python(script, *models, cwd=tmp_path).stdout.splitlines()
    assert ["more than the limit" in line for line in lines] == [True] * len(models)


def test_graphs_nested_too_deep_are_refused(tmp_path):
    proto = conv()
    graph = proto.graph
    for _ in range(200):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
        graph.name = "branch"
    with pytest.raises(qairt.QairtError):
        qairt.convert(proto)


def test_an_edited_ep_context_model_is_refused_or_run_as_edited(saved, tmp_path):
    compiled = qairt.load(saved / "conv.bin")
    proto = onnx.load(compiled.save(tmp_path / "m.onnx"))
    proto.graph.node.append(onnx.helper.make_node("Neg", ["y"], ["negated"]))
    proto.graph.value_info.append(proto.graph.output[0])
    proto.graph.output[0].name = "negated"
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(qairt.QairtError, match="edited on purpose"):
        qairt.load(tmp_path / "m.onnx")
    del proto.metadata_props[:]
    onnx.save(proto, tmp_path / "m.onnx")
    assert_array_equal(qairt.load(tmp_path / "m.onnx")(X)["negated"], -compiled(X)["y"])


def test_loading_a_foreign_ep_context_model_prints_nothing(saved, tmp_path):
    proto = onnx.load(qairt.load(saved / "conv.bin").save(tmp_path / "quiet.onnx"))
    del proto.metadata_props[:]
    onnx.save(proto, tmp_path / "quiet.onnx")
    script = "import sys, qairt; qairt.load(sys.argv[1])"
    command = [sys.executable, "-c", script, tmp_path / "quiet.onnx"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


@pytest.mark.skipif(sys.platform == "win32", reason="SIGSTOP stands in for the endless loop")
def test_a_binary_without_its_manifest_cannot_hang_the_caller(saved, tmp_path, monkeypatch):
    with qairt.load(shutil.copy(saved / "conv.bin", tmp_path)) as model:
        model.initialize()
        (session,) = model._judged.executor.loader.pool.sessions.values()
        monkeypatch.setattr(session, "_timeout", 0.3)
        session._session._worker.start()._process.send_signal(signal.SIGSTOP)
        with pytest.raises(
            qairt.QairtError, match=r"Damaged file\? .*conv\.bin.*timeout of 0\.3 s"
        ):
            model(X)
        assert model(X, timeout=60)["y"].max() > 1
