"""SoC specs such as `chipset:SM8650` or `dsp_arch:v73;soc_model:43|50`."""

import re
from typing import Self

from pydantic import PositiveInt

from qairt._core.chips import Chip, find_chip, resolve_chip
from qairt._core.errors import ArgumentError, suggest
from qairt.api._base import AISWBaseModel, ConfigEnum
from qairt.api.configs._backend import get_backend_spec

_KEYS = ("chipset", "dsp_arch", "soc_model", "cores")
_EXAMPLES = "Write it like 'chipset:SM8650' or 'dsp_arch:v73;soc_model:43|50'."


class DspArchitecture(ConfigEnum):
    """A version of the Hexagon architecture."""

    v66 = "v66"
    v68 = "v68"
    v69 = "v69"
    v73 = "v73"
    v75 = "v75"
    v79 = "v79"
    v81 = "v81"
    v85 = "v85"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return super()._missing_(f"v{value}" if str(value).isdigit() else value)

    @classmethod
    def list_options(cls) -> list[str]:
        return [member.value for member in cls]


class SocDetails(AISWBaseModel):
    """One chip, as far as it has been described."""

    chipset: str | None = None
    dsp_arch: DspArchitecture | None = None
    soc_model: PositiveInt | None = None
    cores: PositiveInt | None = None
    vtcm_size_in_mb: PositiveInt | None = None
    supports_fp16: bool | None = None


def to_arch_number(arch: DspArchitecture | None) -> int | None:
    return None if arch is None else int(arch[1:])


def find_described_chip(details: SocDetails) -> Chip:
    return resolve_chip(details.chipset, details.soc_model, to_arch_number(details.dsp_arch))


def _split_specs(text: str) -> list[dict[str, str]]:
    """Split at each comma, and at each key that comes again."""
    specs: list[dict[str, str]] = []
    for group in text.split(","):
        spec: dict[str, str] = {}
        for entry in filter(None, map(str.strip, re.split(r";|\s+(?=\w+\s*:)", group))):
            key, colon, value = (part.strip() for part in entry.partition(":"))
            key = key.lower()
            if not colon and find_chip(entry):
                key, value = "chipset", entry
            if not value:
                raise ArgumentError(f"{entry!r} in SoC spec {text!r} is not key:value. {_EXAMPLES}")
            if key not in _KEYS:
                raise ArgumentError(f"SoC spec {text!r} has key {key!r}. {suggest(key, _KEYS)}")
            if key in spec:
                specs.append(spec)
                spec = {}
            spec[key] = value
        if spec:
            specs.append(spec)
    return specs


def _parse_number(key: str, value: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", value.strip()):
        raise ArgumentError(f"{key} must be a positive whole number, not {value!r}. {_EXAMPLES}")
    return int(value.strip())


def _parse_architecture(value: str) -> DspArchitecture:
    try:
        return DspArchitecture(value)
    except ValueError:
        raise ArgumentError(
            f"Unknown dsp_arch {value!r}. Expected one of: {', '.join(DspArchitecture)}."
        ) from None


def get_soc_details(specs_str: str) -> list[SocDetails]:
    """Parse one or more SoC specs, as written. `soc_model:43|50` gives one entry for each id."""
    if not isinstance(specs_str, str):
        raise ArgumentError(f"A SoC spec is text, not {type(specs_str).__name__}. {_EXAMPLES}")
    specs = _split_specs(specs_str)
    if not specs or any(spec.keys() == {"cores"} for spec in specs):
        raise ArgumentError(f"SoC spec {specs_str!r} names no chip. {_EXAMPLES}")
    return [
        SocDetails(
            chipset=spec.get("chipset"),
            dsp_arch=_parse_architecture(spec["dsp_arch"]) if "dsp_arch" in spec else None,
            soc_model=None if soc_model is None else _parse_number("soc_model", soc_model),
            cores=_parse_number("cores", spec["cores"]) if "cores" in spec else None,
        )
        for spec in specs
        for soc_model in (spec["soc_model"].split("|") if "soc_model" in spec else [None])
    ]


def populate_soc_details_from_factory(soc_detail: SocDetails, backend: str = "HTP") -> SocDetails:
    """Overwrite `soc_detail` with the chip table's facts, and return it.

    The chip is found by `chipset`, else by `soc_model`, else by `dsp_arch`.
    """
    has_npu = get_backend_spec(backend).in_npu
    if soc_detail.chipset:
        chip = resolve_chip(soc_detail.chipset)
    elif soc_detail.soc_model:
        chip = resolve_chip(soc_model=soc_detail.soc_model)
    elif soc_detail.dsp_arch:
        chip = find_described_chip(soc_detail)
    else:
        raise ArgumentError("These SocDetails name no chip. Set chipset, soc_model or dsp_arch.")
    soc_detail.chipset, soc_detail.soc_model = chip.name, chip.soc_model
    if has_npu:
        soc_detail.dsp_arch = DspArchitecture._missing_(chip.arch)
        soc_detail.vtcm_size_in_mb, soc_detail.supports_fp16 = chip.vtcm_mb, chip.fp16
    return soc_detail


def soc_details_from_str(specs_str: str) -> list[SocDetails]:
    """Parse SoC specs and complete each from the chip table, keeping what was written."""
    completed = []
    for written in get_soc_details(specs_str):
        known = written.model_copy()
        if known.soc_model:
            # In `chipset:SM8550;soc_model:43|50`, the id tells the entries apart.
            known.chipset = None
        populate_soc_details_from_factory(known)
        completed.append(known.model_copy(update=written.model_dump(exclude_none=True)))
    return completed


def require_one_soc(details: str | SocDetails) -> SocDetails:
    """Give the single description that compiling or emulating needs."""
    found = [details] if isinstance(details, SocDetails) else get_soc_details(details)
    if len(found) != 1:
        raise ArgumentError(
            f"soc_details {details!r} describes {len(found)} chips, but a binary is for one. "
            "Name one chip, and compile once for each."
        )
    return found[0]


def find_one_chip(details: str | SocDetails) -> Chip:
    return find_described_chip(require_one_soc(details))
