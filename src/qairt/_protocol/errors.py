"""The one error that engines raise; the host turns it into a `QairtError`."""


class EngineError(Exception):
    """`code` is QNN's error code. `unavailable` marks a missing library, package or provider."""

    def __init__(self, message: str, code: int | None = None, *, unavailable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.unavailable = unavailable
