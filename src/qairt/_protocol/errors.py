"""The one error that engines raise; the host turns it into a `QairtError`."""


class EngineError(Exception):
    """An engine's failure. `code` is QNN's, and `unavailable` marks a missing library."""

    def __init__(self, message: str, code: int | None = None, *, unavailable: bool = False) -> None:
        super().__init__(message)
        self.message, self.code, self.unavailable = message, code, unavailable
