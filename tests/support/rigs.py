"""What a test does when a program or library that it needs is not installed."""

import importlib
import os
import sys

import pytest

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux")


def require_rig(present, what):
    """Skip on a developer's machine; in CI a missing rig is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def require_module(name):
    """Import what only tests need. Without it a test skips, or in CI fails."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
