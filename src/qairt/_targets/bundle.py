"""Starts the worker as the package `qairt_worker`, so that `qairt/__init__.py` never runs."""

import functools
from pathlib import Path

FOLDER = Path(__file__).parents[1]
_PACKAGES = ("_protocol", "_worker")

# For `python -c`, with this folder, the lifeline and the host's `sys.path` as arguments.
LOCAL_BOOTSTRAP = """\
import sys
package = sys.modules["qairt_worker"] = type(sys)("qairt_worker")
package.__path__ = [sys.argv[1]]
from qairt_worker._worker.server import main
sys.path += sys.argv[3:]
main(int(sys.argv[2]))
"""


@functools.cache
def build_zipapp() -> bytes:
    """The worker as one file for `python FILE`. The same sources always give the same bytes."""
    import io
    import zipfile

    sources = {
        f"qairt_worker/{path.relative_to(FOLDER).as_posix()}": path.read_bytes()
        for package in _PACKAGES
        for path in (FOLDER / package).rglob("*")
        if path.suffix in (".py", ".onnx")
    }
    sources["qairt_worker/__init__.py"] = b""
    sources["__main__.py"] = b"from qairt_worker._worker.server import main\nmain()\n"
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name in sorted(sources):
            bundle.writestr(zipfile.ZipInfo(name), sources[name])
    return archive.getvalue()
