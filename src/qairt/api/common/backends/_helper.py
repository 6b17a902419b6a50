"""What the backends' config helpers have in common."""

from typing import ClassVar

from pydantic import BaseModel

from qairt._core.backends import BACKENDS
from qairt._protocol.platforms import name_extension_library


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
