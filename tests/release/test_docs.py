"""The manual's examples print what it shows, and its links lead somewhere."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import real_models
from tests.support.processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)```", re.DOTALL)
# A text block right after an example is what it prints.
SHOWN = re.compile(r"\s*(<!-- figures vary -->\n)?```text\n(.*?)```", re.DOTALL)
END = "-- end of an example --"


def examples_of(page):
    """The code of each Python block and block of `qairt` command lines, with what it prints."""
    text, examples = page.read_text(encoding="utf-8"), []
    for block in BLOCK.finditer(text):
        excuse, language, code = block.groups()
        steps = []
        if language == "python":
            compile(code, page.name, "exec")
            steps = [f"exec(compile({code!r}, {page.name!r}, 'exec'), example)"]
        elif language == "sh":
            lines = code.replace("\\\n", " ").splitlines()
            commands = (line for line in lines if line.startswith("qairt"))
            steps = [f"subprocess.run({line!r}, shell=True, check=True)" for line in commands]
        if steps and not excuse:
            examples.append(("\n".join(steps), SHOWN.match(text, block.end())))
    return examples


def is_shown(printed, shown, figures_vary=False):
    """Line breaks and alignment do not count, and `...` stands for anything."""
    if figures_vary:
        printed, shown = (re.sub(r"\d+([.,]\d+)*", "0", text) for text in (printed, shown))
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(printed.split())) is not None


def test_a_figure_or_a_line_that_differs_is_noticed():
    assert is_shown("at  64 dB\nmore", "at 64 dB ...")
    assert not is_shown("at 61 dB", "at 64 dB")
    assert not is_shown("at 64 dB\nmore", "at 64 dB")
    assert is_shown("at 61.5 dB", "at 64 dB", figures_vary=True)


@pytest.fixture
def workshop(tmp_path):
    """The files that the examples take for granted."""
    for name in ("resnet18", "minilm", "magika", "silero_vad"):
        shutil.copy(getattr(real_models, name)(), tmp_path)
    np.save(tmp_path / "cat.npy", real_models.photograph("chelsea"))
    (tmp_path / "photos").mkdir()
    # With a fourth, every example that quantizes would try the algorithms too.
    for name in ("astronaut", "coffee", "rocket"):
        np.save(tmp_path / "photos" / f"{name}.npy", photograph := real_models.photograph(name))
        photograph.tofile(tmp_path / f"{name}.raw")
    (tmp_path / "inputs.txt").write_text("astronaut.raw\ncoffee.raw\n")
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_print_what_is_shown_and_no_warning(page, workshop, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    examples = examples_of(page)
    script = "".join(f"{code}\nprint({END!r}, flush=True)\n" for code, _ in examples)
    done = run_python(f"import subprocess\nexample = {{}}\n{script}", cwd=workshop)
    assert "Traceback" not in done.stderr
    assert "QairtWarning" not in done.stderr
    for (_, shown), printed in zip(examples, done.stdout.split(END)[:-1], strict=True):
        assert not shown or is_shown(printed, shown[2], bool(shown[1])), printed


def anchors_of(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_options_page_names_every_field():
    from qairt import CompileConfig, ExecutionConfig
    from qairt.api.configs.common import ContextExecuteConfig
    from qairt.api.converter.converter_config import ConverterConfig

    page = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")
    configs = (ExecutionConfig, ContextExecuteConfig, CompileConfig, ConverterConfig)
    assert [name for c in configs for name in c.model_fields if f"`{name}`" not in page] == []
