"""The base of configs that exist only to be written as backend-extension JSON."""

from typing import Any, ClassVar

from pydantic import Field, JsonValue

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
