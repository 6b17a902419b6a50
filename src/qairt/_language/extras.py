"""The libraries of the `[llm]` extra."""

import contextlib
from collections.abc import Iterator

from qairt._core.errors import UnsupportedError


@contextlib.contextmanager
def explain_missing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(
            f"Language models need the package {error.name!r}. Install the extra that has it: "
            "pip install 'open-qairt[llm]'"
        ) from error
