"""A model that is compiled for one chip."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qairt._accuracy.shipping import prepare_for_saving
from qairt._compiler.artifact import Artifact
from qairt._compiler.description import describe_model, list_stages
from qairt._compiler.storage import files as storage
from qairt._core.errors import UnsupportedError, cite
from qairt._core.findings import AppliedRepair
from qairt._core.paths import choose_destination
from qairt._formats.manifest import Stage
from qairt._protocol.options import FileFormat
from qairt.api._module import Module
from qairt.api._runnable import Runnable
from qairt.api.configs.common import BackendType

if TYPE_CHECKING:
    from qairt._tuning.report import Tuning

__all__ = ["CompiledModel"]


class CompiledModel(Runnable):
    """A QNN context binary with one or more graphs, and any stages that the host runs."""

    _IS_COMPILED = True
    _saved: Artifact | None = None
    _tuning: "Tuning | None" = None

    @property
    def _artifact(self) -> Artifact:
        assert isinstance(self._model, Artifact)
        return self._model

    @property
    def module(self) -> Module:
        """Its context binary, as `module.path`."""
        if self.cpu_nodes:
            raise UnsupportedError(
                f"{self.name!r} needs the host for a part, so no one file holds it. Use `save`."
            )
        return Module(self._artifact)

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
        return list(dict.fromkeys(n for g in self._artifact.manifest.graphs for n in g.cpu_nodes))

    @property
    def stages(self) -> list[Stage]:
        """Its parts in the order that they run, each with a `kind`, "npu" or "host", and `nodes`.

        A graph that runs wholly on the NPU is one stage. Those of several graphs follow each other.
        """
        return [stage for graph in self._artifact.manifest.graphs for stage in list_stages(graph)]

    @property
    def npu_share(self) -> float | None:
        """The part of the work on the NPU, from 0 to 1; of several graphs, the least.

        It is None for an EPContext model that ONNX Runtime has partitioned.
        """
        shares = [graph.npu_share for graph in self._artifact.manifest.graphs]
        return None if None in shares else min(share or 0 for share in shares)

    @property
    def repairs(self) -> list[AppliedRepair]:
        """The rewrites that were made for the NPU, each with `repair`, `node` and `description`."""
        return [repair for graph in self._artifact.manifest.graphs for repair in graph.repairs]

    @property
    def rewrites(self) -> list[str]:
        """The names of the rewrites that were made for speed."""
        built = (each for graph in self._artifact.manifest.graphs for each in graph.built)
        return list(dict.fromkeys(name for graph in built for name in graph.rewrites))

    @property
    def tuning(self) -> "Tuning | None":
        """What `tune` tried, as `trials`, and what it `kept`. None unless this call tuned it."""
        return self._tuning

    def save(self, path: str | os.PathLike[str], *, verify: bool = True) -> Path:
        """Write a `.bin`, with its manifest and stages beside it, or an EPContext `.onnx`.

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
                f"{self.name!r} is an EPContext model with other nodes ({cite(self.cpu_nodes)}). "
                "Save it as .onnx, or compile its source for a .bin."
            )
        if not any(graph.built for graph in artifact.manifest.graphs):
            raise UnsupportedError(
                f"The shapes of all that {self.name!r} runs on the NPU depend on the data, so it "
                "has no binary yet. Give `convert` some `samples`, and compile it again."
            )
        write = storage.save_ep_context if is_onnx else storage.save_with_manifest
        checked = prepare_for_saving(artifact, verify)
        write(checked, file)
        self._saved = checked
        return file

    def describe(self) -> dict[str, Any]:
        """Give what `qairt inspect` shows. After `save`, it has the file's limits and verdicts."""
        return describe_model(self._saved or self._model)
