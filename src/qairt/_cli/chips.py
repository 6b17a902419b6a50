"""`qairt chips`."""

from typing import Annotated

from typer import Argument

from qairt._cli import options


def command(
    search: Annotated[
        str | None,
        Argument(metavar="[TEXT]", help="Only chips with this in a name or architecture."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the known chips. An empty cell is unknown."""
    from qairt._cli import output
    from qairt._core.chips import all_chips, chip_named

    wanted = (search or "").casefold()
    chips = [
        chip for chip in all_chips() if wanted in f"{chip} {chip.marketing_name or ''}".casefold()
    ]
    rows = [
        {
            "chipset": chip.name,
            "soc_model": chip.soc_model,
            "dsp_arch": chip.arch and f"v{chip.arch}",
            "vtcm_mb": chip.vtcm_mb,
            "fp16": chip.fp16,
            "name": chip.marketing_name,
        }
        for chip in chips or [chip_named(wanted)]
    ]
    if as_json:
        output.print_json(rows)
        return
    words = {True: "yes", False: "no", None: ""}
    cells = ([*(row | {"fp16": words[row["fp16"]]}).values()] for row in rows)  # type: ignore[index]
    output.print_table(list(rows[0]), cells, right=("soc_model", "vtcm_mb"))
