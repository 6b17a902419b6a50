"""Saved folders: for `load`, for Genie, and among the user's own files."""

import json
import shutil

import pytest

import qairt
from qairt._language import storage
from qairt._targets.interface import TargetFacts
from qairt._targets.local import LocalTarget
from tests.language.genie import ask_genie
from tests.language.models import STORY
from tests.support.processes import run_python

load = qairt.LanguageModel.load


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def read_all(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_moved_folder_generates_the_same_without_pytorch_or_onnx(llm, copy, tmp_path):
    script = """
        import sys
        print(qairt.LanguageModel.load(sys.argv[1]).generate("Hi", max_new_tokens=3).token_ids)
        assert not {"torch", "transformers", "onnx", "safetensors"} & sys.modules.keys()
    """
    printed = run_python(script, copy, QAIRT_CACHE_DIR=tmp_path / "cache").stdout
    assert json.loads(printed) == llm.generate("Hi", max_new_tokens=3).token_ids
    assert not any(str(tmp_path.parent).encode() in data for data in read_all(copy).values())


def test_genie_runs_the_folder_as_it_is_and_gives_the_float_models_tokens(saved, tiny, monkeypatch):
    # glibc then fills new memory with huge floats, which Genie leaves in half of its cache.
    monkeypatch.setenv("MALLOC_PERTURB_", "132")
    text = ask_genie(saved, STORY[:20], 8)
    tokens = tiny.tokenizer.encode(text, add_special_tokens=False)
    assert len(tokens) == 8
    tiny.require_greedy(tiny.tokenizer.encode(STORY[:20]), tokens)


def test_the_binaries_for_devices_share_their_weights(saved, monkeypatch):
    plain, shared = (qairt.load(folder / "part_1_of_2.bin") for folder in (saved, saved / "device"))
    assert plain.graph_names == shared.graph_names
    weights = 2 * 2 * 64 * (3 * 96 + 2 * 64 + 2 * 32)
    assert plain.module.path.stat().st_size - shared.module.path.stat().st_size > 0.9 * weights
    with pytest.raises(qairt.QairtError, match="the emulator cannot load.*the folder around"):
        load(saved / "device").generate("Hi")

    def refuse(self, program, *_):
        raise qairt.QairtError(program.path.stat().st_size)

    monkeypatch.setattr(LocalTarget, "find_facts", lambda *_: TargetFacts(None, False, None))
    monkeypatch.setattr(LocalTarget, "open", refuse)
    with pytest.raises(qairt.QairtError, match=f"^{shared.module.path.stat().st_size}$"):
        load(saved).generate("Hi")


@pytest.mark.parametrize(
    "name",
    ["embeddings.bin", "tokenizer.json", "part_2_of_2.bin", "part_1_of_2.bin.json", "probe.bin"],
)
def test_a_damaged_or_missing_file_is_named(name, copy):
    (copy / name).write_bytes((copy / name).read_bytes()[:-4] + b"1234")
    with pytest.raises(ValueError, match=f"Damaged file.*{name}"):
        load(copy)
    (copy / name).unlink()
    with pytest.raises(ValueError, match=f"lacks {name}"):
        load(copy)


def test_a_description_that_is_edited_newer_or_absent_is_refused(copy, tiny):
    text = (path := copy / "language_model.json").read_text()
    for old, new, message in [
        ('"context_length": 48', '"context_length": 64', "its own checksum"),
        ('"format_version": 1', '"format_version": 2', "Upgrade open-qairt"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(qairt.QairtError, match=message):
            load(copy)
    with pytest.raises(ValueError, match="use `LanguageModel.build`"):
        load(tiny.folder)


def test_saving_replaces_a_saved_model_and_nothing_else(llm, copy, tiny):
    (copy / "notes.txt").write_text("mine")
    before = read_all(copy)
    load(copy).save(copy)
    assert read_all(copy) == before
    load(copy / "device").save(copy)
    assert (copy / "notes.txt").read_text() == "mine"
    assert not list((copy / "device").iterdir())

    before = read_all(tiny.folder)
    with pytest.raises(ValueError, match="it has 'tokenizer.json'"):
        llm.save(tiny.folder)
    assert read_all(tiny.folder) == before
    with pytest.raises(ValueError, match="which is a file"):
        llm.save(copy / "notes.txt")


def test_a_save_that_fails_leaves_the_earlier_model(copy, monkeypatch):
    def fill_disk(file, source):
        file.write(b"part")
        if source.name == "probe.bin":
            raise OSError(28, "No space left on device")

    before, model = read_all(copy), load(copy / "device")
    monkeypatch.setattr(storage, "copy_into", fill_disk)
    with pytest.raises(qairt.QairtError, match="No space left"):
        model.save(copy)
    assert read_all(copy) == before
