"""qnn-net-run's output folder: `Result_<n>/<tensor>.raw`, written as results arrive."""

import contextlib
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from qairt._core.errors import QairtError
from qairt._core.tensors import Array, Values
from qairt._formats.input_list import sanitize

_MAX_NAME_LENGTH = 200
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def name_files(names: Iterable[str], unnamed: str) -> dict[str, str]:
    """A plain word for each name, distinct even where letter case is ignored."""
    words: dict[str, str] = {}
    taken = set()
    # A name that is a plain word already keeps it.
    for index, name in sorted(enumerate(names), key=lambda pair: sanitize(pair[1]) != pair[1]):
        word = stem = sanitize(name)[:_MAX_NAME_LENGTH] if name else f"{unnamed}_{index}"
        if sys.platform == "win32" and _WINDOWS_DEVICE.fullmatch(stem):
            word = stem = f"_{stem}"
        copy = 1
        while word.lower() in taken:
            copy += 1
            word = f"{stem}_{copy}"
        taken.add(word.lower())
        words[name] = word
    return words


@contextlib.contextmanager
def report_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QairtError(
            f"Cannot write to {folder}: {error.strerror or error}. Make room, or choose another "
            "--output_dir."
        ) from None


class ResultTree:
    """The results of one graph. A result's folder appears only when it is complete."""

    def __init__(self, folder: Path, native: bool) -> None:
        self.folder = folder
        self.count = 0
        self.tensors: dict[str, dict[str, object]] = {}
        """The file, type and shape of each output, as in the first result."""
        self._native = native
        self._words: dict[str, str] = {}
        with report_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, outputs: Values) -> None:
        self._words = self._words or name_files(outputs, "Output")
        result = self.folder / f"Result_{self.count}"
        partial = self.folder / f".{result.name}.partial"
        with report_write_errors(self.folder):
            partial.mkdir(exist_ok=True)
            try:
                for name, array in outputs.items():
                    self._write_tensor(partial, name, array)
                if result.is_dir():
                    for file in partial.iterdir():
                        file.replace(result / file.name)
                else:
                    partial.rename(result)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        self.count += 1

    def _write_tensor(self, folder: Path, name: str, array: Array) -> None:
        if array.dtype.hasobject:
            raise QairtError(
                f"The output {name!r} holds text or objects, which a raw file cannot. "
                "Run this model from Python."
            )
        stored = array if self._native else array.astype(np.float32, copy=False)
        if array.dtype.kind in "iu" and not self._native and (stored != array).any():
            raise QairtError(
                f"The output {name!r} holds whole numbers that float32 cannot. "
                "Give --use_native_output_files."
            )
        file = f"{self._words[name]}{'' if stored.dtype == np.float32 else '_native'}.raw"
        (folder / file).write_bytes(stored.tobytes())
        if name not in self.tensors:
            shape = list(stored.shape)
            self.tensors[name] = {"file": file, "datatype": str(stored.dtype), "dimensions": shape}
