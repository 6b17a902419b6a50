"""The front ends for ONNX, in a file or in memory. Importing this loads no ONNX library."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qairt._core.cache import find_or_build, make_key
from qairt._core.digests import digest_bytes, digest_file
from qairt._core.errors import ArgumentError
from qairt._formats.external_data import find_beside
from qairt._frontends.interface import Frontend

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

_MAX_PROTO_BYTES = (1 << 31) - 1


class OnnxFile(Frontend):
    """A model on disk, parsed at most once and only if the cache cannot answer."""

    def __init__(self, path: Path) -> None:
        self.path, self.name, self.origin = path.absolute(), path.stem, repr(str(path))
        self.size = path.stat().st_size
        if self.size > _MAX_PROTO_BYTES:
            raise ArgumentError(
                f"{self.origin} has {self.size} bytes, and an ONNX file holds at most "
                "2 GB. Export the model with its weights as external data."
            )
        self._digest = digest_file(path)

    @functools.cached_property
    def proto(self) -> "onnx.ModelProto":
        from qairt._frontends.onnx_reader import parse

        return parse(self.path.read_bytes(), self.origin)

    @functools.cached_property
    def _outline(self) -> dict[str, Any]:
        def build(_: Path) -> dict[str, Any]:
            from qairt._frontends.onnx_reader import summarize

            return summarize(self.proto)

        return find_or_build(make_key("outline", self._digest), build).facts

    @property
    def is_compiled(self) -> bool:
        """Whether it is an EPContext model."""
        return bool(self._outline["compiled"])

    @property
    def content_key(self) -> tuple[str, ...]:
        files = (find_beside(self.path, location) for location in self._outline["files"])
        return (self._digest, *map(digest_file, files))

    def read(self) -> "ir.Model":
        from qairt._frontends.onnx_reader import deserialize

        if self.is_compiled:
            raise ArgumentError(
                f"{self.origin} is an EPContext model, which is already compiled. Open it with "
                "`qairt.load`, or convert the model that it was made from."
            )
        return deserialize(self.proto, self.path, self.origin)


class OnnxProto(Frontend):
    """A model in memory, as it was when this was made."""

    def __init__(self, proto: "onnx.ModelProto") -> None:
        from google.protobuf.message import EncodeError

        try:
            self._data = proto.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise ArgumentError(
                f"The model cannot be serialized ({error}); past 2 GB that is expected. Save it "
                "with `onnx.save(..., save_as_external_data=True)` and pass the path."
            ) from error
        self.name, self.origin = proto.graph.name or "model", "the model"
        self.size = len(self._data)

    @property
    def content_key(self) -> tuple[str, ...]:
        return (digest_bytes(self._data),)

    def read(self) -> "ir.Model":
        from qairt._frontends.onnx_reader import deserialize, parse

        return deserialize(parse(self._data, self.origin), None, self.origin)
