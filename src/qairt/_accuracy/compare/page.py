"""A comparison as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from qairt._accuracy.compare.plot import Series, plot
from qairt._accuracy.compare.report import STAGE_TITLES, Findings, format_db


def render_page(report: Findings) -> str:
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    notes = "".join(f"<p>{escape(note)}</p>" for note in report.notes)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(report.model)}: qairt compare</title>
<style>{style}</style>
<h1>{escape(report.title)}</h1>
<p id="verdict" class="{"right" if report.ok else "wrong"}">{escape(report.summary)}</p>
{notes}
{_render_outputs(report)}
{_render_drift(report)}
{_render_layers(report)}
</html>
"""


def _render_table(
    report: Findings, label: str, names: Sequence[str], figures: Sequence[str], rows: Iterable[str]
) -> str:
    head = "".join(f'<th rowspan="2" class="name">{name}</th>' for name in names)
    head += "".join(
        f'<th colspan="{len(figures)}" class="start {stage}">{STAGE_TITLES[stage]}</th>'
        for stage in report.stages
    )
    below = _render_cells(figures, "th") * len(report.stages)
    return (
        f'<div class="scrolls"><table id="{label}"><thead><tr>{head}</tr><tr>{below}</tr></thead>\n'
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )


def _render_cells(texts: Sequence[str], tag: str = "td") -> str:
    first, *rest = texts
    return f'<{tag} class="start">{first}</{tag}>' + "".join(f"<{tag}>{t}</{tag}>" for t in rest)


def _render_row(
    label: str, names: Sequence[str], figures: Iterable[Sequence[str]], wrong: bool
) -> str:
    cells = "".join(f'<td class="name">{escape(name)}</td>' for name in names)
    marked = ' class="wrong"' if wrong else ""
    return f'<tr id="{label}"{marked}>{cells}{"".join(map(_render_cells, figures))}</tr>\n'


def _render_outputs(report: Findings) -> str:
    rows = (
        _render_row(
            f"output-{index}",
            [output.name],
            (difference.format_cells() for difference in output.stages.values()),
            bool(output.wrong_in),
        )
        for index, output in enumerate(report.outputs.values())
    )
    figures = ["SQNR dB", "Largest error", "Worst slice dB"]
    return "<h2>Outputs</h2>" + _render_table(report, "outputs", ["Output"], figures, rows)


def _render_drift(report: Findings) -> str:
    plots = "".join(
        f"<h3>{escape(output.name)}</h3>"
        + plot([Series(STAGE_TITLES[s], f"{s} line", db) for s, db in output.drift.items()], "Step")
        for output in report.outputs.values()
        if output.drift
    )
    return (
        plots
        and f"<h2>Drift over the stream</h2><p>Each stage feeds its own state back.</p>{plots}"
    )


def _render_layers(report: Findings) -> str:
    layers = report.layers
    if not layers:
        return ""
    series = []
    for stage in report.stages:
        total = [layer.total[stage].sqnr_db for layer in layers]
        own = [layer.own[stage].sqnr_db for layer in layers]
        series.append(Series(f"{STAGE_TITLES[stage]}, all error", f"{stage} line", total))
        series.append(Series(f"{STAGE_TITLES[stage]}, own error", f"{stage} dots", own))
    wrong = {index for index, layer in enumerate(layers) if layer.wrong_in}
    rows = (
        _render_row(
            f"layer-{index}",
            [f"{index}. {layer.name}", layer.op_type],
            (
                [format_db(layer.total[s].sqnr_db), *layer.own[s].format_cells()]
                for s in report.stages
            ),
            index in wrong,
        )
        for index, layer in enumerate(layers)
    )
    figures = ["All dB", "Own dB", "Largest own", "Worst slice dB"]
    return (
        "<h2>Error by layer</h2><p>Higher is better, and exact layers are drawn at the top. A line "
        "includes the error inherited from earlier layers; a dot is the layer's own. Click the "
        "plot to go to a layer's row.</p>"
        + plot(series, "Layer", [layer.name for layer in layers], wrong)
        + _render_table(report, "layers", ["Layer", "Operator"], figures, rows)
    )
