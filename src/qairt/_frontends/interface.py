"""What every front end offers: a key for a user's model, and the model as a graph."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir


class Frontend(ABC):
    """One model in its user's format. Making one is cheap: it is read only after a cache miss."""

    name: str
    origin: str
    """How errors refer to it."""
    size: int
    """Its bytes, by which the source of a binary is told from its neighbours."""

    @property
    @abstractmethod
    def content_key(self) -> tuple[str, ...]:
        """Digests of all that decides the graph."""

    @abstractmethod
    def read(self) -> "ir.Model":
        """Give the graph, with every node and value named as its user knows them."""
