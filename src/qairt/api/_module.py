"""The file behind a model, as Qualcomm's API shows it."""

from pathlib import Path
from typing import Any

from qairt._compiler.artifact import Artifact
from qairt._compiler.description import describe_model


class Module:
    """A model's DLC or context binary, in the cache. `save` also verifies, and adds a manifest."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self.name, self.info = artifact.name, ModuleInfo(artifact)

    @property
    def path(self) -> Path:
        """The file, to read or to copy while the model exists."""
        return self._artifact.path

    def graph_names(self) -> list[str]:
        return list(self._artifact.graphs)


class ModuleInfo:
    """What a module says of itself."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact

    def as_dict(self) -> dict[str, Any]:
        """Give what `describe` gives. The keys are open-qairt's own."""
        return describe_model(self._artifact)
