"""A model that is converted, but not compiled for a chip."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from qairt._accuracy.shipping import prepare_for_saving
from qairt._compiler.artifact import Artifact
from qairt._compiler.compilation import lower_source
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._compiler.storage import files as storage
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.paths import choose_destination
from qairt._targets.local import LOCAL
from qairt.api._module import Module
from qairt.api._runnable import Runnable
from qairt.api.configs._backend import BackendType, get_backend_spec

__all__ = ["Model"]


class Model(Runnable):
    """A source, which runs on the CPU unless told otherwise, or a DLC, which runs on HTP."""

    _made_for = BackendType.HTP

    def __setattr__(self, name: str, value: object) -> None:
        if name == "lora_use_cases":
            raise UnsupportedError(
                "LoRA adapters cannot be switched here. Merge each into the weights, and compile "
                "the models as a list with weight_sharing_enabled."
            )
        super().__setattr__(name, value)

    @property
    def module(self) -> Module:
        """Its DLC, as `module.path`. It is made when first asked for."""
        # Holding it keeps its file in the cache.
        self._module = Module(self._lower())
        return self._module

    def _lower(self) -> Artifact:
        if not isinstance(self._model, Source):
            return self._model
        backend = get_backend_spec(self._made_for)
        return lower_source(self._model, CompileOptions(LOCAL.find_default_chip(backend), backend))

    @property
    def name(self) -> str:
        """The file's stem, unless set. `compile` names the graph after it."""
        return self._model.name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str) or not name or "\0" in name:
            raise ArgumentError(f"A model's name must be some text, not {name!r}.")
        model = self._model
        if not isinstance(model, Source) and len(graphs := model.manifest.graphs) == 1:
            manifest = replace(model.manifest, graphs=(replace(graphs[0], name=name),))
            model = replace(model, manifest=manifest)
        self.destroy()
        self._hold(replace(model, name=name))

    @property
    def quantization_report(self) -> dict[str, Any] | None:
        """How `convert` quantized the model; None if it did not."""
        model = self._model
        return (model.report or None) if isinstance(model, Source) else None

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a `.dlc`, with its manifest beside it, or an `.onnx`.

        Args:
            path: The file, or a folder for `<name>.dlc`.

        Returns:
            The file's path.

        Raises:
            QairtError: The model cannot be lowered to a DLC, or the file cannot be written.
        """
        model = self._model
        advice = "For a .bin, save what qairt.compile(model) returns."
        file = choose_destination(path, self.name, (".dlc", ".onnx"), advice)
        if file.suffix.lower() == ".dlc":
            storage.save_with_manifest(prepare_for_saving(self._lower(), verify=True), file)
        elif isinstance(model, Source):
            storage.save_onnx(model, file)
        else:
            raise UnsupportedError(
                f"{self.name!r} is a DLC, which cannot be turned back into ONNX. Save it as .dlc, "
                "or compile it and save that as .onnx."
            )
        return file
