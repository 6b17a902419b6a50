"""Prints tables, JSON and progress. Names from a model are never read as markup."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

_MAX_NODES = 12


def escape(text: object) -> str:
    """Escape control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> None:
    """Print rows, with the columns in `right` aligned right. In a pipe, lines never wrap."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(column, justify="right" if column in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape("" if cell is None else cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_facts(facts: Mapping[str, object]) -> None:
    print_table(["", ""], ((name, value) for name, value in facts.items() if value is not None))


def format_verdict(verdict: Mapping[str, str]) -> str:
    return ": ".join(filter(None, verdict.values()))


def format_json(value: object) -> str:
    return json.dumps(_spell_infinities(value), indent=2, default=str, allow_nan=False)


def print_json(value: object) -> None:
    print(format_json(value))


def _spell_infinities(value: Any) -> Any:
    """Turn infinities and NaN, which JSON lacks, into text."""
    if isinstance(value, Mapping):
        return {key: _spell_infinities(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_infinities(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def show_spinner(description: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner while long work runs, on a terminal only. Gives a way to change its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(escape(description))) as status:
        yield lambda text: status.update(Text(escape(text)))


def format_nodes(nodes: Sequence[str]) -> str:
    """List a screenful of names; `--json` has them all."""
    rest = len(nodes) - _MAX_NODES
    return ", ".join(nodes[:_MAX_NODES]) + (f" and {rest} more" if rest > 0 else "")


def format_stages(kinds: Sequence[str], npu_share: float | None) -> str:
    from qairt._core.findings import format_share

    share = "an unknown part" if npu_share is None else format_share(npu_share)
    return f"{share} of the work" + (f"; stages: {', '.join(kinds)}" if "host" in kinds else "")
