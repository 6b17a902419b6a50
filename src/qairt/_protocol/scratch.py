"""Where scratch files go."""

import os
import tempfile
from pathlib import Path


def find_scratch_parent() -> str:
    parent = os.environ.get("QAIRT_TMP_DIR")
    if not parent:
        return tempfile.gettempdir()
    Path(parent).mkdir(parents=True, exist_ok=True)
    return str(Path(parent).absolute())


def make_scratch_folder() -> tempfile.TemporaryDirectory[str]:
    # Windows cannot delete a file that ONNX Runtime still has mapped.
    return tempfile.TemporaryDirectory(
        prefix="qairt-", dir=find_scratch_parent(), ignore_cleanup_errors=True
    )
