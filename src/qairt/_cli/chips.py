"""`qairt chips`."""

from typing import Annotated

from typer import Argument

from qairt._cli import options, output
from qairt.api import tools


def command(
    search: Annotated[
        str | None,
        Argument(metavar="[TEXT]", help="Only chips with this in a name or architecture."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the known chips. An empty cell is unknown."""
    rows = tools.list_chips(search or "")
    if as_json:
        output.print_json(rows)
        return
    words = {True: "yes", False: "no", None: ""}
    cells = ([*(row | {"fp16": words[row["fp16"]]}).values()] for row in rows)
    output.print_table(list(rows[0]), cells, right=("soc_model", "vtcm_mb"))
