"""The table of Qualcomm chips.

The figures in `chips.csv` are those that ExecuTorch, LiteRT, Qualcomm AI Hub Models and
Qualcomm's automotive pages publish, or that Qualcomm's libraries give for the chip. An empty cell
is unknown. SM7425 has no published id, so it has that of the smallest chip of its architecture.
"""

import csv
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from qairt._core.errors import ArgumentError, UnsupportedError, cite, suggest

DEFAULT_CHIPSET = "SM8650"
MIN_HTP_ARCH = 68

# Published sources disagree on these ids, so both are accepted.
_OTHER_SOC_MODELS = {"QCS6490": 35, "QCM6490": 35, "QCS8550": 43}
# The chip that stands for an architecture when nothing else is named.
_CHIPSET_OF_ARCH = {
    68: "SM8350",
    69: "SM8450",
    73: "SM8550",
    75: "SM8650",
    79: "SM8750",
    81: "SM8850",
    85: "SM8950",
}


@dataclass(frozen=True)
class Chip:
    """One chipset. `arch` is the Hexagon version (75 for v75); None always means unknown."""

    name: str
    soc_model: int
    arch: int | None = None
    vtcm_mb: int | None = None
    fp16: bool | None = None
    lpai_version: str | None = None
    marketing_name: str | None = None

    def __str__(self) -> str:
        return f"{self.name} (v{self.arch})" if self.arch else self.name

    def require_htp(self) -> None:
        if self.arch is not None and self.arch < MIN_HTP_ARCH:
            raise UnsupportedError(
                f"{self} has a Hexagon DSP but no HTP, which starts at v{MIN_HTP_ARCH}. "
                "Choose a newer chip (`qairt chips` lists them), or run on backend='CPU'."
            )


@functools.cache
def get_chips() -> tuple[Chip, ...]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as table:
        return tuple(
            Chip(
                name=row["chipset"],
                soc_model=int(row["soc_model"]),
                arch=int(row["dsp_arch"][1:]) if row["dsp_arch"] else None,
                vtcm_mb=int(row["vtcm_mb"]) if row["vtcm_mb"] else None,
                fp16={"yes": True, "no": False}.get(row["fp16"]),
                lpai_version=row["lpai_hw"] or None,
                marketing_name=row["marketing_name"] or None,
            )
            for row in csv.DictReader(table)
        )


def _simplify(name: str) -> str:
    words = name.casefold().replace("+", "plus")
    return re.sub(r"qualcomm|qcom|snapdragon|dragonwing|[^a-z0-9]", "", words)


@functools.cache
def _index_chips() -> dict[str, Chip]:
    chips = get_chips()
    marketed = {_simplify(chip.marketing_name): chip for chip in chips if chip.marketing_name}
    return marketed | {_simplify(chip.name): chip for chip in chips}


def find_chip(name: str) -> Chip | None:
    """Look up a part number, with or without a suffix (SM8750-AC), or a marketing name."""
    key = _simplify(name)
    if key in _index_chips():
        return _index_chips()[key]
    part = re.fullmatch(r"([a-z]{2,3}\d{3,4})[a-z]{1,3}\d?", key)
    return _index_chips().get(part[1]) if part else None


def require_chip(name: str) -> Chip:
    chip = find_chip(name)
    if chip is None:
        names = [label for c in get_chips() for label in (c.name, c.marketing_name) if label]
        raise ArgumentError(
            f"Unknown chipset {name!r}. {suggest(name, names)} `qairt chips` lists them all."
        )
    return chip


def find_chip_by_soc_model(soc_model: int) -> Chip | None:
    """The best described chip with this id; several part numbers can share one."""
    return max(
        (chip for chip in get_chips() if chip.soc_model == soc_model),
        key=lambda c: (bool(c.arch), bool(c.vtcm_mb), c.fp16 is not None, c.name.startswith("SM")),
        default=None,
    )


def resolve_chip(
    chipset: str | None = None, soc_model: int | None = None, arch: int | None = None
) -> Chip:
    """The chip that any of these describe, refusing a description that contradicts itself."""
    if chipset is not None:
        chip = require_chip(chipset)
        if soc_model not in (None, chip.soc_model, _OTHER_SOC_MODELS.get(chip.name)):
            raise ArgumentError(
                f"{chip.name} has soc_model {chip.soc_model}, not {soc_model}. "
                "Give only one of chipset and soc_model."
            )
    elif soc_model is not None:
        found = find_chip_by_soc_model(soc_model)
        if found is None:
            raise ArgumentError(
                f"No known chip has soc_model {soc_model}. `qairt chips` lists the valid values."
            )
        chip = found
    elif arch is not None:
        if arch not in _CHIPSET_OF_ARCH:
            raise UnsupportedError(
                f"Cannot compile for dsp_arch v{arch}: the HTP architectures are "
                f"{cite(f'v{known}' for known in _CHIPSET_OF_ARCH)}. Name one of them."
            )
        chip = require_chip(_CHIPSET_OF_ARCH[arch])
    else:
        chip = require_chip(DEFAULT_CHIPSET)
    if arch is not None and chip.arch not in (None, arch):
        raise ArgumentError(
            f"{chip.name} (soc_model {chip.soc_model}) has dsp_arch v{chip.arch}, not v{arch}. "
            "Correct dsp_arch or leave it out."
        )
    return replace(chip, arch=arch) if arch else chip
