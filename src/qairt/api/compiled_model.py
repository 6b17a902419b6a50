"""A model that is compiled for one chip."""

import os
from pathlib import Path
from typing import Any

from qairt._accuracy.shipping import prepare_for_saving
from qairt._compiler.artifact import Artifact
from qairt._compiler.description import describe_model
from qairt._compiler.storage import files as storage
from qairt._core.errors import UnsupportedError, cite
from qairt._core.findings import AppliedRepair
from qairt._core.paths import choose_destination
from qairt._protocol.options import FileFormat
from qairt.api._runnable import Runnable
from qairt.api.configs.common import BackendType

__all__ = ["CompiledModel"]


class CompiledModel(Runnable):
    """A QNN context binary with one or more graphs, or a model with some nodes on the CPU."""

    _saved: Artifact | None = None

    @property
    def _artifact(self) -> Artifact:
        assert isinstance(self._model, Artifact)
        return self._model

    @property
    def backend(self) -> BackendType:
        """The backend that it was compiled for."""
        return BackendType(self._artifact.manifest.backend.name)

    @property
    def chipset(self) -> str | None:
        """The chip that it was compiled for, if the binary says."""
        chip = self._artifact.manifest.chip
        return chip.name if chip else None

    @property
    def sdk_version(self) -> str | None:
        """The QNN SDK that compiled it. A device needs this release or a newer one."""
        return self._artifact.manifest.sdk_version

    @property
    def cpu_nodes(self) -> list[str]:
        """The source nodes that run on the CPU, which takes `allow_cpu_fallback`."""
        return [node for graph in self._artifact.manifest.graphs for node in graph.cpu_nodes]

    @property
    def repairs(self) -> list[AppliedRepair]:
        """The rewrites that were made for the NPU, each with `repair`, `node` and `description`."""
        return [repair for graph in self._artifact.manifest.graphs for repair in graph.repairs]

    def save(self, path: str | os.PathLike[str], *, verify: bool = True) -> Path:
        """Write a `.bin`, with its manifest beside it, or an EPContext `.onnx`.

        Args:
            path: The file, or a folder for `<name>.bin`.
            verify: Whether a model with samples or calibration data first runs on them.

        Returns:
            The file's path.

        Raises:
            AccuracyError: It gets a sample wrong. Nothing is written.
            QairtError: The format cannot hold this model, or the file cannot be written.
        """
        artifact = self._artifact
        advice = "For a .dlc, save the model before it is compiled."
        file = choose_destination(path, self.name, (".bin", ".onnx"), advice)
        is_onnx = file.suffix.lower() == ".onnx"
        if not is_onnx and artifact.format is not FileFormat.BINARY:
            raise UnsupportedError(
                f"{self.name!r} has nodes on the CPU ({cite(self.cpu_nodes)}), which a context "
                "binary cannot hold. Save it as .onnx."
            )
        write = storage.save_ep_context if is_onnx else storage.save_with_manifest
        checked = prepare_for_saving(artifact, verify)
        write(checked, file)
        self._saved = checked
        return file

    def describe(self) -> dict[str, Any]:
        """Give what `qairt inspect` shows. After `save`, it has the file's limits and verdicts."""
        return describe_model(self._saved or self._model)
