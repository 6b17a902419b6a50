"""What every front end offers: a key for a user's model, and the model as a graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from qairt._core.tensors import TensorSpec, Values

if TYPE_CHECKING:
    import os

    import onnx
    import onnx_ir as ir
    from torch.export import ExportedProgram
    from torch.nn import Module

    Convertible: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | Module | ExportedProgram


class Examples(NamedTuple):
    """What the user said of the inputs, for a format that has no shapes of its own."""

    samples: Any = None
    dataset: Any = None
    """The calibration data."""
    declared: Sequence[TensorSpec] = ()
    batch: int | None = None
    constants: Values = MappingProxyType({})


class Frontend(ABC):
    """One model in its user's format. It is read only after a cache miss."""

    name: str
    origin: str
    """How errors refer to it."""
    size: int
    """Its bytes, by which the source of a binary is told from its neighbours."""
    samples: Any = None
    """The samples, or else the data set, by the graph's names, if the front end named them."""

    @property
    @abstractmethod
    def content_key(self) -> tuple[str, ...]:
        """Digests of all that decides the graph."""

    @abstractmethod
    def read(self) -> "ir.Model":
        """Give the graph, with every node and value named as its user knows them."""
