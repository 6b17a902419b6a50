"""What a call asks for, as plain values."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from qairt._compiler.request import CompileOptions
from qairt._core.backends import BackendSpec
from qairt._core.chips import Chip
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import Schedule


@dataclass(frozen=True)
class RunOptions:
    """The options of a call. `key` stands for those that decide what is loaded."""

    backend: BackendSpec | None = None
    """None is the model's own. With `engine.provider`, it only labels the result."""
    chip: Chip | None = None
    engine: EngineOptions = field(default_factory=EngineOptions)
    compile: CompileOptions | None = None
    """How to compile a source on demand, where that is not the default way."""
    allow_cpu_fallback: bool = False
    strict: bool = False
    htp_configs: tuple[str, ...] = ()
    """The names of the given options that only HTP reads."""
    unapplied: Mapping[str, str] = field(default_factory=dict)
    """Hints that the other options leave without effect, with the reasons."""

    debug: bool = False
    set_output_tensors: tuple[str, ...] = ()
    optional_outputs: Mapping[str | None, tuple[str, ...] | None] = field(default_factory=dict)
    """By graph; the key None stands for every graph."""
    state_outputs: tuple[str, ...] = ()
    """Outputs that feed back, and so are needed even if `optional_outputs` leaves them out."""
    native_inputs: tuple[str, ...] | bool = False
    native_outputs: bool = False

    verify: Literal["auto", "first", "always", "off"] = "auto"
    profiling_level: str | None = None
    """The user's level; `engine` has the backend's."""

    # The rest stays out of `key`, but for whether the schedule repeats.
    schedule: Schedule = field(default=Schedule(), repr=False)
    timeout: float | None = field(default=None, repr=False)
    queue_depth: int | None = field(default=None, repr=False)
    """How far inputs are read ahead; None is not at all, unless there are several streams."""
    streams: int | None = field(default=None, repr=False)
    """0 chooses by measuring; so does None, for inputs that are safe to read ahead."""

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether one input means one inference, with nothing to measure."""
        return self.schedule == Schedule() and self.profiling_level is None

    @property
    def leaves_engine_open(self) -> bool:
        """Whether neither a provider nor a library is named."""
        return self.engine.provider is None and self.engine.library is None

    @property
    def may_watch(self) -> bool:
        """Whether a device may run the graph with watches. A measurement runs it as it is."""
        measures = self.schedule.repeats or self.profiling_level is not None
        return self.verify == "auto" and not (measures or self.debug)

    @functools.cached_property
    def key(self) -> str:
        return repr((self, self.schedule.repeats))

    def is_native_input(self, name: str) -> bool:
        return self.native_inputs is True or name in (self.native_inputs or ())

    def get_optional_outputs(self, graph: str) -> tuple[str, ...] | None:
        """Give the optional outputs that are wanted of a graph; None is all."""
        return self.optional_outputs.get(graph, self.optional_outputs.get(None))
