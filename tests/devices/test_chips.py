"""Which chip a piece of hardware has: by what it calls itself, by asking QNN, or not at all."""

import numpy as np
import onnx
import pytest

import qairt
from qairt._core.backends import HTP
from qairt._core.chips import get_chips, require_chip
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._targets import local
from qairt._targets.chip_names import name_chip, recognize_chip
from qairt._targets.identification import probe_chip
from qairt._targets.process import ProcessChannel
from qairt._targets.worker import Worker
from tests.support.graphs import conv, normal
from tests.support.processes import STOCK, run_python

X = normal(1, 3, 8, 8)


@pytest.mark.parametrize(
    ("names", "chip"),
    [
        (["SM8750-AC", "sun"], "SM8750 (v79)"),
        (["SM8735", "Snapdragon", "sun"], "SM8735 (v73)"),
        (["SM7635", "volcano"], "SM7635 (v73)"),
        (["CQ8750S", "sun"], "CQ8750S (v79)"),
        (["QCM8550", "kalama"], "QCM8550 (v73)"),
        (["QCS5430", "lahaina"], "QCS5430 (v68)"),
        (["SM7425"], "SM7425 (v69)"),
        (["SXR2250P"], "SXR2250P (v69)"),
        (["SA8620P"], "SA8620P (v75)"),
        (["LAHAINA\n", "lahaina"], "SM8350 (v68)"),
        (["YUPIK", "lahaina"], "SM7325 (v68)"),
        (["Snapdragon", "qcom,kalamap-hdk qcom,kalamap qcom,hdk"], "SM8550 (v73)"),
        (["Snapdragon", "kalama"], "SM8550 (v73)"),
        (["Snapdragon", "qcom,qcs6490-rb3gen2 qcom,qcm6490"], "QCS6490 (v68)"),
        (["thundercomm,rubikpi3\0qcom,qcm6490\0"], "QCM6490 (v68)"),
        (["lenovo,thinkpad-t14s\0qcom,x1e78100\0qcom,x1e80100\0"], "SC8380XP (v73)"),
        (["microsoft,surface-pro-12in qcom,x1p42100"], "SC8380XP (v73)"),
        (["SA8295P_v2.1_ft0_ADP"], "SA8295 (v68)"),
        (["Snapdragon(R) X Elite - X1E80100 - Qualcomm(R) Oryon(TM) CPU"], "SC8380XP (v73)"),
        (["Snapdragon(R) X 12-core X1E80100 @ 3.40 GHz"], "SC8380XP (v73)"),
        (["Snapdragon(R) X - X126100 - Qualcomm(R) Oryon(TM) CPU"], "SC8380XP (v73)"),
        (["Microsoft SQ3 @ 3.0 GHz"], "SC8280XP (v68)"),
        (["Snapdragon 8 Gen 3\n"], "SM8650 (v75)"),
        # Each of these families has chips with different NPUs.
        (["Snapdragon", "lahaina"], "None"),
        (["pineapple"], "None"),
        (["sun"], "None"),
        (["Microsoft SQ2 @ 3.15 GHz"], "None"),
        (["Tensor G4", "zumapro"], "None"),
        (["Board 888 rev 2"], "None"),
    ],
)
def test_chips_are_recognised(names, chip):
    assert str(recognize_chip(names)) == chip


def test_parts_with_one_id_have_one_htp():
    htps = {chip.soc_model: chip.arch for chip in get_chips() if (chip.arch or 0) >= 68}
    assert [c.name for c in get_chips() if htps.get(c.soc_model, c.arch) != c.arch] == []


def test_an_unknown_chip_goes_by_its_most_telling_name():
    assert name_chip(["", "Snapdragon", "acme,board\0qcom,new\0"]) == "acme,board qcom,new"


def test_qnn_says_which_chip_it_runs_on():
    """The emulator answers as the first chip with an HTP."""
    library = local.find_local_libraries(HTP).backend
    assert probe_chip(Worker(ProcessChannel), library) == require_chip("SM8350")


@pytest.fixture
def snapdragon(monkeypatch):
    """This machine names itself like a Snapdragon. The emulator stays behind it."""

    def become(name, answers=True):
        monkeypatch.setattr(local, "is_arm", lambda: True)
        monkeypatch.setattr(local, "read_own_names", lambda: [name])
        monkeypatch.setattr(local, "detect_chip", lambda: recognize_chip([name]))
        if not answers:
            ask = local._probe_chip.__wrapped__
            monkeypatch.setattr(local, "_probe_chip", lambda path: ask(f"{path}.absent"))

    return become


def test_a_snapdragon_compiles_and_checks_for_itself_and_for_no_other(snapdragon):
    model = qairt.convert(conv())
    assert qairt.compile(model).chipset == "SM8650"
    snapdragon("SM8550")
    assert (qairt.compile(model).chipset, qairt.check(model).chipset) == ("SM8550", "SM8550")
    run = model(X, backend="HTP").run
    assert (run.chipset, run.emulated) == ("SM8550", False)
    other = qairt.CompileConfig(backend="HTP", soc_details="chipset:SM8650")
    with pytest.raises(UnsupportedError, match=r"for SM8650 \(v75\) on this SM8550 .* x86 machine"):
        qairt.compile(model, config=other)


def test_an_unknown_name_is_settled_by_qnn(snapdragon):
    snapdragon("qcom,newer")
    assert local.LOCAL.find_default_chip().name == "SM8350"
    report = qairt.check(qairt.convert(conv()))
    assert (report.chipset, [risk.kind for risk in report.risks]) == ("SM8350", ["precision"])


@pytest.mark.parametrize("name", ["qcom,newer", "SM4635"], ids=["no name", "no architecture"])
def test_a_chip_that_nobody_knows_is_refused_until_it_is_named(snapdragon, name):
    model = qairt.convert(conv())
    compiled = qairt.compile(model)
    snapdragon(name, answers=False)
    for call in (
        lambda: model(X, backend="HTP"),
        lambda: compiled(X),
        lambda: qairt.compile(model),
    ):
        with pytest.raises(UnsupportedError, match=rf"(?s)calls its chip '{name}'.*soc_details"):
            call()
    run = model(X, backend="HTP", soc_details="dsp_arch:v73").run
    assert (run.chipset, dict(run.unapplied)) == ("SM8550", {})


@pytest.fixture(scope="module")
def for_two_chips(tmp_path_factory):
    """EPContext models that the provider wrote for SM8650 and SM8750, embedded and not."""
    folder = tmp_path_factory.mktemp("chips")
    onnx.save(conv(), folder / "conv.onnx")
    script = """
    for embed in "01":
        entries = {"ep.context_enable": "1", "ep.context_embed_mode": embed}
        session("conv.onnx", entries | {"ep.context_file_path": f"{embed}.onnx"}, soc_model="57,69")
    """
    run_python(STOCK + script, cwd=folder)
    return folder


@pytest.mark.parametrize("name", ["0.onnx", "1.onnx"])
def test_a_model_for_several_chips_loads_and_is_saved_whole(for_two_chips, name, tmp_path):
    model = qairt.load(for_two_chips / name)
    for copy in (model, *(qairt.load(model.save(tmp_path / f)) for f in ("a.bin", "a.onnx"))):
        assert (copy.chipset, copy.describe()["other_chipsets"]) == ("SM8650", ["SM8750"])
        assert [tensor.shape for tensor in copy.output_tensors] == [(1, 4, 6, 6)]
        with pytest.raises(UnsupportedError, match=r"several chips .*'SM8750 .*emulator cannot"):
            copy(X)


def test_on_hardware_a_model_for_several_chips_is_left_to_qnn(for_two_chips, snapdragon):
    model = qairt.load(for_two_chips / "1.onnx")
    snapdragon("SM8550")
    with pytest.raises(UnsupportedError, match="cannot run on the older SM8550"):
        model(X)
    snapdragon("SM8750")
    # This is as far as the provider gets on the emulator too.
    with pytest.raises(qairt.QairtError, match="contextCreateFromBinary failed"):
        model(X)


def test_a_damaged_model_for_several_chips_is_called_so(for_two_chips, tmp_path):
    (tmp_path / "0.onnx").write_bytes((for_two_chips / "0.onnx").read_bytes())
    (binaries,) = for_two_chips.glob("0*.bin")
    (tmp_path / binaries.name).write_bytes(np.arange(999).tobytes())
    with pytest.raises(ArgumentError, match="Damaged file"):
        qairt.load(tmp_path / "0.onnx")
