"""ONNX Runtime's QNN provider, which compiles a source itself, without our repairs."""

from qairt._backends.ort import ProviderBackend
from qairt._compiler.artifact import AnyModel
from qairt._compiler.lower.toolchain import require_compilable
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.backends import CPU
from qairt._core.chips import Chip
from qairt._core.errors import ArgumentError
from qairt._protocol.options import EngineOptions

QNN_PROVIDER = "QNNExecutionProvider"


class QnnProviderBackend(ProviderBackend):
    """The provider that `provider="QNN"` names, set to one chip."""

    needs_fixed_shapes = True

    def takes(self, model: AnyModel) -> bool:
        return self.options.engine.provider == QNN_PROVIDER

    def _configure(
        self, source: Source, unapplied: dict[str, str]
    ) -> tuple[EngineOptions, Chip | None]:
        engine = self.options.engine
        if not self.spec.per_chip:
            return engine, None
        # The provider brings its own libraries, so only the target's chip is of interest.
        facts = self.target.find_facts(CPU)
        if facts.unknown_chip:
            facts = self.target.find_facts(self.spec)
        chip = self._choose_chip(facts, None, unapplied)
        require_compilable(source, CompileOptions(chip))
        given = dict(engine.provider_options, soc_model=str(chip.soc_model))
        if chip.vtcm_mb is not None and int(given.get("vtcm_mb", 0)) > chip.vtcm_mb:
            raise ArgumentError(
                f"QNN option vtcm_mb is {given['vtcm_mb']}, but {chip.name} has {chip.vtcm_mb} MB. "
                "Lower it or leave it out."
            )
        return engine._replace(provider_options=tuple(given.items())), chip
