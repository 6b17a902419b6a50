"""The HTML report, as Chromium lays it out."""

import html
import json
import math
import re
import shutil
import subprocess

import pytest

from qairt._accuracy.compare.comparison import Comparison
from qairt._accuracy.compare.report import Difference, LayerComparison, OutputComparison
from qairt._core.metrics import Slice
from tests.support.rigs import require_rig

ODD_NAME = '<img src="x.png">[bold]&amp;' + "/encoder" * 20
STAGES = ("quantized", "HTP")

# Opens the report in a frame, clicks the marked column of the plot, and writes what it sees.
INSPECTOR = """<!doctype html><pre id="seen"></pre>
<iframe src="report.html" style="width: %dpx; height: 600px"></iframe>
<script>
onload = () => {
  const view = frames[0], page = view.document, all = (s) => [...page.querySelectorAll(s)];
  const plot = all("svg").at(-1), marked = plot.querySelector("rect.wrong");
  const dots = [...plot.querySelectorAll("circle.HTP")].map((dot) => dot.getBoundingClientRect());
  const frame = plot.getBoundingClientRect(), band = marked.getBoundingClientRect();
  const lowest = dots.reduce((a, b) => (b.y > a.y ? b : a));
  marked.dispatchEvent(new view.MouseEvent("click", {bubbles: true}));
  setTimeout(() => seen.textContent = JSON.stringify({
    plots: all("svg").length,
    dots: dots.filter((d) => d.width > 0 && d.top >= frame.top && d.bottom <= frame.bottom).length,
    lowestIsMarked: band.left < lowest.left && lowest.right < band.right,
    target: page.querySelector("tr:target td")?.textContent,
    styled: view.getComputedStyle(all("polyline")[0]).fill === "none",
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    fetches: all("img, script, link").length + view.performance.getEntriesByType("resource").length,
  }), 100);
};
</script>"""


def report():
    def stages(sqnr_db):
        return dict.fromkeys(STAGES, Difference(sqnr_db, 0.5, Slice(1, 7, sqnr_db)))

    own = [math.inf, 40, 38, -math.inf, 41, 300]
    layers = tuple(
        LayerComparison(
            ODD_NAME if index == 3 else f"layer{index}",
            "Conv",
            (),
            "t",
            stages(35 if index < 3 else 2),
            stages(sqnr_db),
            "HTP" if index == 3 else None,
        )
        for index, sqnr_db in enumerate(own)
    )
    output = OutputComparison(ODD_NAME, stages(2), dict.fromkeys(STAGES, (30, 9, 2)), "HTP")
    return Comparison(ODD_NAME, "SM8650", True, None, 3, STAGES, {ODD_NAME: output}, layers, ())


@pytest.mark.parametrize("width", [1200, 400])
def test_the_page_plots_each_layer_and_leads_to_the_wrong_one(tmp_path, width):
    require_rig(shutil.which("chromium"), "chromium")
    report().save(tmp_path / "report.html")
    (tmp_path / "inspect.html").write_text(INSPECTOR % width)
    command = [
        *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", "--virtual-time-budget=5000"),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "inspect.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search(r'id="seen">(.*?)</pre>', dom)[1])) == {
        "plots": 2,
        "dots": 6,
        "lowestIsMarked": True,
        "target": f"3. {ODD_NAME}",
        "styled": True,
        "overflows": False,
        "fetches": 0,
    }


def test_a_name_is_not_markup_in_the_terminal_table():
    assert "[bold]&amp;" in str(report())
