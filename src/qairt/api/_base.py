"""What all config classes and enums have in common."""

import enum
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from qairt._core.errors import ArgumentError, suggest


class ConfigEnum(enum.StrEnum):
    """An enum of strings that accepts its values, and its names, in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        wanted = str(value).strip().casefold()
        return next((m for m in cls if wanted in (m.value.casefold(), m.name.casefold())), None)

    @classmethod
    def _parse(cls, value: object, what: str) -> Self:
        """Give the member for a value, or raise an error that calls it a `what`."""
        if (member := cls._missing_(value)) is None:
            raise ArgumentError(f"Unknown {what} {value!r}. {suggest(value, map(str, cls))}")
        return member


def to_lowercase(value: object) -> object:
    """Normalize the value of a field whose choices are lower-case words."""
    return value.strip().lower() if isinstance(value, str) else value


def to_uppercase(value: object) -> object:
    return value.strip().upper() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(to_lowercase)
# For the configs that are used as soon as their module is imported.
BUILT_ON_IMPORT = ConfigDict(defer_build=False)


class AISWBaseModel(BaseModel):
    """A config: unknown fields are refused, and assignments are validated."""

    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        arbitrary_types_allowed=True,
        protected_namespaces=(),
        # Inputs can hold passwords.
        hide_input_in_errors=True,
        # Most programs use few of the configs, and each schema takes milliseconds to build.
        defer_build=True,
    )

    _LACKING: ClassVar[Mapping[str, str]] = {}
    """Fields of Qualcomm's class that can only be left off here, with what to do instead."""

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.keys() <= cls.model_fields.keys():
            return fields
        given = {name: value for name, value in fields.items() if value or name not in cls._LACKING}
        for name in given.keys() - cls.model_fields.keys():
            advice = cls._LACKING.get(name) or suggest(name, cls.model_fields)
            raise ValueError(f"{cls.__name__} has no field {name!r}. {advice}")
        return given

    def __setattr__(self, name: str, value: Any) -> None:
        # Pydantic keeps a value that a rule about several fields has refused.
        fields, fields_set = dict(self.__dict__), set(self.model_fields_set)
        try:
            super().__setattr__(name, value)
        except ValueError:
            object.__setattr__(self, "__dict__", fields)
            object.__setattr__(self, "__pydantic_fields_set__", fields_set)
            raise
