"""The backends, by name and by QNN's number."""

from typing import Annotated

from pydantic import AfterValidator

from qairt._core.backends import BACKENDS, BackendSpec
from qairt._core.errors import ArgumentError
from qairt.api._base import ConfigEnum


class BackendType(ConfigEnum):
    """What executes a model."""

    AIC = "AIC"
    CPU = "CPU"
    GPU = "GPU"
    HTP = "HTP"
    HTP_MCP = "HTP_MCP"
    LPAI = "LPAI"

    @property
    def id(self) -> int:
        """QNN's number for the backend."""
        return BACKENDS[self.value].qnn_id

    @staticmethod
    def backend_to_id(backend_str: str) -> int:
        """Give QNN's number for a backend's name."""
        return parse_backend(backend_str).id

    @classmethod
    def from_id(cls, backend_id: int) -> "BackendType":
        """Give the backend that has this number in QNN."""
        for backend in cls:
            if backend.id == backend_id:
                return backend
        known = ", ".join(f"{spec.qnn_id} ({spec})" for spec in BACKENDS.values())
        raise ArgumentError(f"No backend has the id {backend_id!r}. Expected one of: {known}.")

    @staticmethod
    def is_valid_backend(backend_str: str) -> bool:
        return BackendType._missing_(backend_str) is not None

    @classmethod
    def offline_preparable_backends(cls) -> "list[BackendType]":
        return [cls.HTP, cls.HTP_MCP, cls.AIC]

    @classmethod
    def quantizable_backends(cls) -> "list[BackendType]":
        return [cls.CPU, cls.HTP, cls.HTP_MCP, cls.LPAI]


def parse_backend(name: object) -> BackendType:
    return BackendType._parse(name, "backend")


def get_backend_spec(name: object) -> BackendSpec:
    return BACKENDS[parse_backend(name)]


Backend = Annotated[BackendType | str, AfterValidator(parse_backend)]
