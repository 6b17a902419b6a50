"""What a call returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from qairt._core.errors import ArgumentError, QairtError, suggest
from qairt._core.tensors import Array
from qairt._runtime.record import ProfilingData, RunRecord

_Outputs: TypeAlias = dict[str, Array]
_ResultData: TypeAlias = (
    _Outputs | Sequence[_Outputs] | dict[str, _Outputs] | dict[str, Sequence[_Outputs]]
)


class _UnknownKeyError(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__


class ExecutionResult:
    """The outputs of a call. Index it by output name, or by graph name where `data` has graphs."""

    __slots__ = ("_run", "data", "profiling_data")

    def __init__(
        self, data: _ResultData | None = None, profiling_data: ProfilingData | None = None
    ) -> None:
        self.data = data
        self.profiling_data = profiling_data
        self._run: RunRecord | None = None

    @property
    def run(self) -> RunRecord:
        """Where the model ran, for how long, and whether the result was verified."""
        if self._run is None:
            raise QairtError("This result has no `run`: it was not returned by calling a model.")
        return self._run

    def _names(self) -> list[str]:
        if isinstance(self.data, Mapping):
            return list(self.data)
        return list(self.data[0]) if self.data else []

    def __getitem__(self, name: str) -> Any:
        data: Any = self.data
        if type(data) is dict and name in data:
            return data[name]
        if name not in self._names():
            raise _UnknownKeyError(f"The result has no {name!r}. {suggest(name, self._names())}")
        return data[name] if isinstance(data, Mapping) else [outputs[name] for outputs in data]

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self[name]) for name in self._names())

    def __repr__(self) -> str:
        return f"ExecutionResult({self._names()}, run={self._run})"


def make_result(data: Any, record: RunRecord, profile: ProfilingData | None) -> ExecutionResult:
    result = ExecutionResult(data, profile)
    result._run = record
    return result
