"""Runs a command inside a rig, after gathering what the device has installed."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[3]
INSTALLED = PROJECT / "build" / "rigs" / "devices"
SCRIPTS = {"adb": "with_adb.sh", "ssh": "with_sshd.sh"}
PROGRAMS = {"adb": ["adb", "bwrap", "ip"], "ssh": ["/usr/sbin/sshd", "ssh-agent", "openssl", "ip"]}


def is_available(kind):
    return (
        sys.platform == "linux"
        and os.geteuid() == 0
        and (INSTALLED / "python3.10").is_dir()
        and all(map(shutil.which, PROGRAMS[kind]))
    )


def _link(source, target):
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy2(source, target)


def _mirror(source, target, *ignored):
    if source.is_dir():
        ignore = shutil.ignore_patterns(*ignored)
        shutil.copytree(source, target, True, ignore, _link, dirs_exist_ok=True)
    elif source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        _link(source, target)


def _dependencies(name, found):
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and requirement.name not in found:
            found.add(requirement.name)
            _dependencies(requirement.name, found)
    return found


def _gather_image(image):
    """adbd, a bare Python 3.10, and under `full` this Python with qairt and what it needs."""
    _mirror(INSTALLED / "adbd", image)
    _mirror(INSTALLED / "python3.10", image / "python3.10")
    full, library = image / "full", Path(sysconfig.get_path("stdlib"))
    _mirror(library, full / "lib" / library.name, "test", "site-packages", "config-*", "*.opt-*")
    _mirror(Path(sys.executable).resolve(), full / "bin" / "python3")
    for shared in library.parent.glob("lib*.so.*") if sys.base_prefix != "/usr" else ():
        _mirror(shared, full / "lib" / shared.name)
    packages = Path(sysconfig.get_path("purelib"))
    files = (
        f for name in _dependencies("open-qairt", set()) for f in importlib.metadata.files(name)
    )
    for name in {file.parts[0] for file in files} - {"..", "__pycache__"}:
        _mirror(packages / name, full / "packages" / name, "tests", "test")
    shutil.copytree(PROJECT / "src" / "qairt", full / "packages" / "qairt")


def run_in_rig(kind, command, env=(), **keywords):
    with tempfile.TemporaryDirectory(prefix="qairt-image-") as name:
        Path(name).chmod(0o755)
        _gather_image(Path(name))
        script = Path(__file__).with_name(SCRIPTS[kind])
        env = os.environ | dict(env) | {"IMAGE": name, "PYTHON": sys.executable}
        return subprocess.run(["bash", script, *command], cwd=PROJECT, env=env, **keywords)
