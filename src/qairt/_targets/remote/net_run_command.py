"""qnn-net-run's flags, input list, JSON and output names, for one of our calls."""

import json
import logging
import re
from collections.abc import Collection
from pathlib import Path

from qairt._core.errors import ExecutionError, cite
from qairt._core.tensors import GraphSpec
from qairt._formats import backend_json
from qairt._formats.input_list import sanitize
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._targets.interface import Program, Schedule

INPUT_LIST = "inputs.txt"
OUTPUT_FOLDER = "output"
CONFIG_FILE = "config.json"
_BACKEND_FILE = "backend.json"
_LOG_LEVELS = {logging.ERROR: "error", logging.WARNING: "warn", logging.INFO: "info"}
# Linting is switched on in the backend's JSON.
_PROFILING_LEVELS = {"basic": "basic", "detailed": "detailed", "linting": "backend"}


def make_backend_json(program: Program, options: EngineOptions) -> str | None:
    """The backend's own JSON, if it has any for these options."""
    if options.extension is not None or not program.backend.per_chip:
        return options.extension
    settings = backend_json.make_htp_json(options, program.chip)
    return json.dumps(settings) if settings else None


def make_config_files(
    program: Program, options: EngineOptions, extensions: str
) -> dict[str, bytes]:
    """Make the config files, by name. `extensions` is the library that reads the backend's."""
    settings = make_backend_json(program, options)
    config = backend_json.make_config_json(
        _BACKEND_FILE if settings else None,
        backend_json.make_context_json(options),
        library=extensions,
    )
    files = {CONFIG_FILE: json.dumps(config) if config else None, _BACKEND_FILE: settings}
    return {name: text.encode() for name, text in files.items() if text}


def name_input_file(inference: int, position: int) -> str:
    return f"input_{inference}_{position}.raw"


def make_input_list(graph: GraphSpec, inferences: int) -> bytes:
    """Make the input list. It cannot quote, so where a name would need that, order alone tells."""
    names = [tensor.name for tensor in graph.inputs]
    plain = all(re.fullmatch(r"[\w./:-]+", name, re.ASCII) for name in names)
    prefixes = [f"{name}:=" if plain else "" for name in names]
    lines = (
        " ".join(
            prefix + name_input_file(line, position) for position, prefix in enumerate(prefixes)
        )
        for line in range(inferences)
    )
    return "".join(f"{line}\n" for line in lines).encode()


def _name_log_level(level: int | None) -> str:
    named = (name for least, name in _LOG_LEVELS.items() if level is None or level >= least)
    return next(named, "verbose")


def make_flags(
    program: Program, options: EngineOptions, graph: str, schedule: Schedule, *, timed: bool
) -> list[str]:
    """List all flags but those that name the backend, the model and the config file."""
    packages = (
        ":".join(filter(None, [Path(package.path).name, *package[1:]]))
        for package in options.op_packages
    )
    level = _PROFILING_LEVELS.get(options.profiling_level or "", "client" if timed else None)
    values = {
        "input_list": ",".join(INPUT_LIST if g.name == graph else "__" for g in program.graphs),
        "output_dir": OUTPUT_FOLDER,
        "log_level": _name_log_level(options.log_level),
        "num_inferences": schedule.count,
        "duration": schedule.seconds,
        "keep_num_outputs": schedule.keep,
        "batch_multiplier": options.batch_multiplier if options.batch_multiplier != 1 else None,
        # A custom profile is in the backend's JSON.
        "perf_profile": options.perf_profile if options.perf_profile != "custom" else None,
        "profiling_level": level,
        "profiling_option": "optrace" if options.optrace else None,
        "platform_options": options.platform_options,
        "op_packages": ",".join(packages) or None,
    }
    switches = {
        "use_native_input_files": True,
        "use_native_output_files": True,
        "synchronous": True,
        "use_mmap": options.use_mmap and program.format is FileFormat.BINARY,
        "shared_buffer": options.shared_buffers,
    }
    return [
        *(f"--{name}={value}" for name, value in values.items() if value is not None),
        *(f"--{name}" for name, is_on in switches.items() if is_on),
    ]


def list_unapplied(program: Program, options: EngineOptions) -> dict[str, str]:
    reasons = {}
    if options.use_mmap and program.format is not FileFormat.BINARY:
        reasons["use_mmap"] = "qnn-net-run maps only context binaries"
    if options.shared_spill_fill_mb:
        reasons["shared_spill_fill_mb"] = "qnn-net-run has one model loaded at a time"
    return reasons


def find_output_paths(graph: GraphSpec, first_results: Collection[str]) -> list[tuple[str, str]]:
    """What comes before and after `Result_<N>` in each output's path.

    The device's listing only chooses among spellings that are made here from the graph's names.
    """
    folders = ["", f"{graph.name}/", f"{sanitize(graph.name)}/"]
    chosen: dict[tuple[str, str], str] = {}
    for tensor in graph.outputs:
        spellings = (
            (folder, f"/{name.lstrip('/')}{suffix}.raw")
            for folder in folders
            for name in (tensor.name, sanitize(tensor.name))
            for suffix in (("", "_native") if tensor.dtype == "float32" else ("_native", ""))
            if ".." not in re.split(r"[/\\]", f"{folder}{name}")
        )
        path = next((s for s in spellings if "Result_0".join(s) in first_results), None)
        if path is None or path in chosen:
            raise ExecutionError(
                f"qnn-net-run wrote no file of its own for the output {tensor.name!r}; it wrote "
                f"{cite(first_results)}. Rename outputs that differ only in punctuation."
            )
        chosen[path] = tensor.name
    return list(chosen)
