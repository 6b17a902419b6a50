"""The profiling and op-package types that configs and results refer to."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from qairt._runtime.record import ProfilingData
from qairt.api._base import AISWBaseModel, ConfigEnum, to_uppercase

__all__ = ["OpPackageIdentifier", "ProfilingData", "ProfilingLevel", "ProfilingOption"]


class ProfilingLevel(ConfigEnum):
    """How much is measured."""

    BASIC = "basic"
    DETAILED = "detailed"
    CLIENT = "client"
    BACKEND = "backend"


class ProfilingOption(ConfigEnum):
    """What is measured besides the level."""

    OPTRACE = "optrace"


class OpPackageIdentifier(AISWBaseModel):
    """A library of custom operators. The text `path:provider[:target]` is accepted in its place."""

    package_path: Annotated[str, BeforeValidator(str)]
    interface_provider: str
    target_name: Annotated[Literal["CPU", "HTP"] | None, BeforeValidator(to_uppercase)] = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A Windows drive letter is part of the path.
        drive = value[:2] if value[1:3] in (":\\", ":/") else ""
        path, *rest = value[len(drive) :].split(":")
        if not 1 <= len(rest) <= 2 or not path or not all(rest):
            raise ValueError(f"Op package {value!r} is not of the form path:provider[:target].")
        names = ("package_path", "interface_provider", "target_name")
        return dict(zip(names, (drive + path, *rest), strict=False))
