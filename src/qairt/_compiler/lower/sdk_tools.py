"""Compiling with Qualcomm's `qnn-context-binary-generator`.

AIC, HTP MCP and LPAI take their options only as backend-extension JSON, which the C API does not
read. The generator does, and comes with the QAIRT SDK.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qairt._compiler.request import BACKEND_BINARY, CompileOptions
from qairt._core.backends import BackendSpec
from qairt._core.errors import ArgumentError, CompileError, UnsupportedError, cite
from qairt._formats.backend_json import make_config_json
from qairt._protocol.messages import Dlc
from qairt._protocol.platforms import (
    list_sdk_folders,
    name_extension_library,
    name_library,
    name_tool,
)
from qairt._protocol.scratch import make_scratch_folder

_GENERATOR = "qnn-context-binary-generator"
_WHERE_FROM = "It comes with Qualcomm's QAIRT SDK"
_LOG_LINES = 12

_log = logging.getLogger("qairt.compile")


def rename_graphs(extension: str, names: Mapping[str, str]) -> str:
    """Give graphs the SDK's names in backend JSON: options for any other name go unread."""

    def rename(section: dict[str, Any]) -> dict[str, Any]:
        if "graph_names" in section:
            section["graph_names"] = [names.get(name, name) for name in section["graph_names"]]
        return section

    return json.dumps(json.loads(extension, object_hook=rename), sort_keys=True)


def generate_binary(
    dlcs: Sequence[Dlc], names: Mapping[str, str], options: CompileOptions, library: Path, to: Path
) -> None:
    """Write the context binary of `dlcs`, and beside it the backend's own (AIC's QPC) if asked."""
    backend, extension = options.backend, rename_graphs(options.engine.extension or "{}", names)
    generator, libraries = _find_generator(backend, library, options.sdk_root)
    folders = list(dict.fromkeys([library.absolute().parent, libraries]))
    with make_scratch_folder() as name:
        scratch = Path(name).absolute()
        arguments = {
            "backend": library.absolute(),
            "model": _find_library(name_library("ModelDlc"), folders, backend),
            "dlc_path": _join_paths(dlcs),
            "output_dir": scratch,
            "binary_file": "context",
            "log_level": "error",
        }
        products = {scratch / "context.bin": to}
        if json.loads(extension):
            reader = _find_library(name_extension_library(backend.library_stem), folders, backend)
            arguments["config_file"] = _write_config(scratch, reader, extension)
        if options.backend_binary is not None:
            arguments["backend_binary"] = "backend"
            products[scratch / "backend.bin"] = to.with_name(BACKEND_BINARY)
        log = _run(generator, arguments, folders, backend)
        for product, target in products.items():
            if not product.is_file():
                raise CompileError(
                    f"{_GENERATOR} reported success for {backend} but wrote nothing for {target}. "
                    f"Check that this SDK supports the backend and its options.{log}"
                )
            shutil.copyfile(product, target)


def _find_generator(
    backend: BackendSpec, library: Path, sdk_root: Path | None
) -> tuple[Path, Path]:
    """Find the generator that suits `library`, and the SDK's libraries for that platform."""
    root = sdk_root or os.environ.get("QAIRT_SDK_ROOT")
    own = library.absolute().parent
    folders = [own] if own.parent.name == "lib" else []
    folders += list_sdk_folders(Path(root).absolute()) if root else []
    # An SDK keeps its libraries in lib/<platform> and the matching tools in bin/<platform>.
    tools = {folder.parent.parent / "bin" / folder.name: folder for folder in folders}
    for folder, libraries in tools.items():
        generator = folder / name_tool(_GENERATOR)
        if generator.is_file():
            return generator, libraries
    sought = f"it is not in {cite(tools)}" if tools else "QAIRT_SDK_ROOT is not set"
    raise UnsupportedError(
        f"{_GENERATOR} is needed to compile for {backend} with backend options, but {sought}. "
        f"{_WHERE_FROM}: set QAIRT_SDK_ROOT or CompileConfig.sdk_root to the SDK's folder."
    )


def _find_library(name: str, folders: Sequence[Path], backend: BackendSpec) -> Path:
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise UnsupportedError(
        f"{name} is needed to compile for {backend}, but it is not in {cite(folders)}. "
        f"{_WHERE_FROM}: set QAIRT_SDK_ROOT to a complete copy."
    )


def _join_paths(dlcs: Sequence[Dlc]) -> str:
    texts = [str(Path(dlc.path).absolute()) for dlc in dlcs]
    for text in texts:
        if "," in text:
            raise ArgumentError(
                f"{_GENERATOR} splits its list of models at commas, and {text!r} has one. "
                "Move the file, or set QAIRT_CACHE_DIR to a folder without a comma."
            )
    return ",".join(texts)


def _write_config(folder: Path, reader: Path, extension: str) -> Path:
    options, config = folder / "options.json", folder / "config.json"
    options.write_text(extension, encoding="utf-8")
    content = make_config_json(str(options), library=str(reader))
    config.write_text(json.dumps(content, indent=2), encoding="utf-8")
    return config


def _run(
    generator: Path, arguments: Mapping[str, object], folders: Sequence[Path], backend: BackendSpec
) -> str:
    """Run the generator, and return the end of its log, ready to follow a message."""
    command = [str(generator), *(f"--{flag}={value}" for flag, value in arguments.items())]
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    search = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
    _log.debug("Running %s", command)
    try:
        # The working directory stays the user's: options may name files relative to it.
        finished = subprocess.run(
            command,
            env=os.environ | {variable: search},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise UnsupportedError(
            f"Cannot start {generator}: {error.strerror}. Make it executable, or use an SDK "
            "that was built for this machine."
        ) from error
    lines = finished.stdout.strip().splitlines()[-_LOG_LINES:]
    log = "".join(f"\n  {line[:300]}" for line in lines)
    if finished.returncode:
        raise CompileError(
            f"{_GENERATOR} could not compile for {backend} (exit status {finished.returncode}). "
            f"Check the backend's options against the SDK's manual.{log}"
        )
    return log
