"""What the backends' configs, and the helpers that write them as JSON, have in common."""

from typing import Any, ClassVar

from pydantic import BaseModel, Field, JsonValue

from qairt._core.backends import BACKENDS
from qairt._protocol.platforms import name_extension_library
from qairt.api._base import AISWBaseModel


class JsonSection(AISWBaseModel):
    """Fields that map to JSON keys, plus `extra_options` for the keys that have no field."""

    _KEY_PREFIX: ClassVar[str] = ""

    extra_options: dict[str, JsonValue] = Field(default_factory=dict)

    @classmethod
    def list_config_options(cls) -> list[str]:
        """List the names of the fields."""
        return sorted(cls.model_fields)

    def _as_json(self, leave_out: frozenset[str] = frozenset()) -> dict[str, Any]:
        values = self.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude={"extra_options", *leave_out}
        )
        return {self._KEY_PREFIX + key: value for key, value in values.items()} | self.extra_options


class ConfigHelper:
    """The base of the helpers that turn one backend's configs into its JSON."""

    _BACKEND: ClassVar[str]
    _CONFIGS: ClassVar[tuple[type[BaseModel], ...]]

    @classmethod
    def list_options(cls) -> dict[str, list[str]]:
        """List the fields of each config class, by the name of the class."""
        return {config.__name__: sorted(config.model_fields) for config in cls._CONFIGS}

    @classmethod
    def list_config_options(cls) -> dict[str, list[str]]:
        """Do the same as `list_options`."""
        return cls.list_options()

    @classmethod
    def shared_library_path(cls) -> str:
        """Name the SDK library through which Qualcomm's tools read the backend's JSON."""
        return name_extension_library(BACKENDS[cls._BACKEND].library_stem)
