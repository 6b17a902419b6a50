"""What a release has written opens, whole, in every later one. The stored files never change."""

import json
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import qairt
from qairt._compiler.origin import read_steps
from qairt._core.backends import HTP
from qairt._core.digests import compute_digest
from qairt._formats.manifest import Manifest, _digest
from qairt._language import storage
from tests.support.graphs import normal, quantized_conv

FORMAT_1 = Path(__file__).parent / "stored" / "format_1.bin.json"


def test_a_manifest_of_format_1_is_read_whole():
    text = FORMAT_1.read_text()
    manifest = Manifest.from_text(text, FORMAT_1.name)
    stored, upgraded = json.loads(text), json.loads(manifest.to_text())
    for graph in upgraded["graphs"]:
        assert (graph.pop("origin"), graph.pop("verified")["status"]) == (None, "skipped")
        assert {b.pop("safe_range") for b in (*graph["inputs"], *graph["outputs"])} == {None}
    assert upgraded | {key: stored[key] for key in ("format_version", "manifest_sha256")} == stored
    quantized, repaired = manifest.graphs
    assert (manifest.chip.name, manifest.backend, manifest.quantized) == ("SM8650", HTP, True)
    assert quantized.spec.inputs[0].quantization.offset == -128
    assert quantized.source_map.find_producer("c").name == "Conv_c"
    assert repaired.inputs[0].limit.high == 2**31 - 1
    assert repaired.outputs[1].constant == (1, 4)
    assert repaired.repairs


def test_a_manifest_of_format_2_is_read_whole():
    text = FORMAT_1.with_name("format_2.bin.json").read_text()
    manifest = Manifest.from_text(text, "format 2")
    assert json.loads(manifest.to_text()) == json.loads(text)
    (graph,) = manifest.graphs
    assert graph.verified.status == "passed"
    assert graph.inputs[0].safe_range[1] > 400
    conversion, specialization = read_steps(graph.origin)
    assert (conversion.constants["k"].tolist(), conversion.symbols) == ([2.0], (("N", 1),))
    assert specialization.inputs[0][:2] == ("x", (1, 8))


def test_a_manifest_of_format_1_drives_a_binary(tmp_path):
    # Qualcomm's binaries are not kept in the repository, so the manifest is sealed to a new one.
    compiled, x = qairt.compile(qairt.convert(quantized_conv())), normal(1, 3, 8, 8)
    binary = compiled.save(tmp_path / "old.bin")
    fields = json.loads(FORMAT_1.read_text())
    del fields["manifest_sha256"], fields["graphs"][1]
    fields["sha256"] = compute_digest(binary)
    (tmp_path / "old.bin.json").write_text(
        json.dumps(fields | {"manifest_sha256": _digest(fields)})
    )
    result = qairt.load(binary)(x)["y"]
    assert result.dtype == np.float32
    assert_array_equal(result, compiled(x)["y"])


def test_a_language_models_description_of_format_1_is_read_whole(tmp_path):
    stored = FORMAT_1.with_name("language_model_1.json")
    (tmp_path / "language_model.json").write_bytes(stored.read_bytes())
    description = storage._make_description(storage._read_fields(tmp_path), tmp_path)
    assert (description.precision, description.architecture.head_size) == ("fp16", 16)
    assert description.layout.name_graph(0, description.layout.chunk) == "prompt_ar16_cl64_1_of_2"
    assert description.conventions.stop_tokens == (257,)
