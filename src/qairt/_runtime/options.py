"""What a call asks for, as plain values."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from qairt._compiler.request import CompileOptions
from qairt._core.backends import HTP, BackendSpec
from qairt._core.chips import Chip
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import Schedule


@dataclass(frozen=True)
class RunOptions:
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
    def compiles_for_htp(self) -> bool:
        return self.backend is HTP and self.engine.provider is None

    @property
    def may_watch(self) -> bool:
        """Whether a device may run the graph with watches. A measurement runs it as it is."""
        measures = self.schedule.repeats or self.profiling_level is not None
        return self.verify == "auto" and not (measures or self.debug)

    @functools.cached_property
    def key(self) -> str:
        return repr((self, self.schedule.repeats))
