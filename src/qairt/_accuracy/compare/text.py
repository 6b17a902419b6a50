"""A comparison as tables for the terminal."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from qairt._accuracy.compare.report import HTP, QUANTIZED, Findings, LayerComparison, format_db

_DRIFT_COLUMNS = 8


def _make_table(names: Sequence[str], figures: Sequence[str]) -> Table:
    return Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


def _add(table: Table, cells: Sequence[str], wrong: bool) -> None:
    # As Text, brackets in a name are not markup.
    first = Text(f"{cells[0]} (wrong)" if wrong else cells[0])
    table.add_row(first, *map(Text, cells[1:]))


def _tabulate_outputs(report: Findings) -> Table:
    table = _make_table(["Output", "Stage"], ["SQNR dB", "Largest error", "Worst slice dB"])
    for output in report.outputs.values():
        for stage, difference in output.stages.items():
            _add(table, [output.name, stage, *difference.format_cells()], output.wrong_in == stage)
    return table


def _tabulate_drift(report: Findings) -> Table:
    count = min(report.samples, _DRIFT_COLUMNS)
    shown = [index * (report.samples - 1) // max(count - 1, 1) for index in range(count)]
    table = _make_table(["SQNR dB at step", "Stage"], [str(step) for step in shown])
    for output in report.outputs.values():
        for stage, steps in output.drift.items():
            _add(table, [output.name, stage, *(format_db(steps[step]) for step in shown)], False)
    return table


def _tabulate_layers(report: Findings, layers: Sequence[LayerComparison]) -> Table:
    titles = {QUANTIZED: "Quant.", HTP: "HTP"}
    figures = [f"{titles[stage]}\n{kind} dB" for stage in report.stages for kind in ("all", "own")]
    table = _make_table(
        ["Layer", "Operator"], [*figures, "Largest\nown error", "Worst own\nslice dB"]
    )
    for layer in layers:
        cells = [layer.name, layer.op_type]
        for stage in report.stages:
            cells += [format_db(layer.total[stage].sqnr_db), format_db(layer.own[stage].sqnr_db)]
        _, largest, worst = layer.own[layer.wrong_in or HTP].format_cells()
        _add(table, [*cells, largest, worst], layer.wrong_in is not None)
    return table


def _pick_worst(layers: Sequence[LayerComparison], count: int | None) -> list[LayerComparison]:
    """Pick the first layers that go wrong and then the noisiest, in the order of the graph."""

    def rank(index: int) -> tuple[bool, float]:
        is_right = layers[index].wrong_in is None
        return is_right, layers[index].own[HTP].sqnr_db if is_right else index

    return [layers[index] for index in sorted(sorted(range(len(layers)), key=rank)[:count])]


def as_text(report: Findings, max_layers: int | None, width: int | None) -> str:
    """Format the findings. Without a `width`, no line is wrapped."""
    parts: list[Table | Text] = [Text(report.title), _tabulate_outputs(report)]
    if any(output.drift for output in report.outputs.values()):
        parts.append(_tabulate_drift(report))
    if shown := _pick_worst(report.layers, max_layers):
        parts.append(_tabulate_layers(report, shown))
    if len(shown) < len(report.layers):
        parts.append(Text(f"The {len(shown)} worst of {len(report.layers)} layers; --all has all."))
    parts += map(Text, (*report.notes, report.summary))
    text = io.StringIO()
    console = Console(file=text, width=width or 100_000, force_jupyter=False, color_system=None)
    for part in parts:
        console.print(part)
        console.line()
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())
