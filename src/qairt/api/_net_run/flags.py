"""qnn-net-run's flags, and the execution options that they stand for."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NoReturn

from qairt._core.backends import BACKENDS
from qairt._core.errors import ArgumentError, UnsupportedError, suggest
from qairt._formats.text import read_text
from qairt._protocol.platforms import name_library
from qairt._version import __version__

_SAME_NAMES = (
    "batch_multiplier", "duration", "keep_num_outputs", "log_level", "num_inferences",
    "perf_profile", "platform_options", "profiling_level", "profiling_option",
    "debug", "use_mmap", "soc_details", "allow_cpu_fallback", "verify",
)  # fmt: skip
_REFUSED = {
    "retrieve_context_list": "Run each binary with --retrieve_context.",
    "binary_updates": "Compile the updated model, and run that.",
    "direct_mode": "It is for the tool's build on the audio DSP. Leave it out.",
    "io_tensor_mem_handle_type": "Use --shared_buffer, which takes the device's usual memory.",
    "graph_profiling_start_delay": "--profiling_level measures every inference.",
    "graph_profiling_num_executions": "--profiling_level measures every inference.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message[0].upper()}{message[1:]}. `--help` lists the flags.")


def _make_number_parser(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= kind(text) < math.inf:
                return kind(text)
        except ValueError:
            pass
        whole = "whole " if kind is int else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not a {whole}number of at least {least:g}")

    return parse


def _make_parser(program: str) -> _Parser:
    parser = _Parser(
        program,
        usage="%(prog)s --backend B (--retrieve_context | --dlc_path | --model) FILE "
        "--input_list FILE [flags]",
        description="Run a context binary, a DLC or an ONNX model, with qnn-net-run's flags.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"open-qairt {__version__}")
    count, whole, sets = (_make_number_parser(int, least) for least in (1, 0, -1))
    positive, size = (_make_number_parser(float, least) for least in (1e-6, 0))

    def add(name: str, value: str | None, text: str, **more: Any) -> None:
        kind: dict[str, Any] = {"metavar": value} if value else {"action": "store_true"}
        group.add_argument(f"--{name}", help=text, **kind, **more)

    group = parser.add_argument_group("what to run")
    add("backend", "B", "a library's path or name (libQnnHtp.so), or a backend (HTP, CPU)")
    add("retrieve_context", "FILE", "a context binary")
    add("dlc_path", "FILES", "DLCs, with commas between them")
    add("model", "FILES", "ONNX models; or libQnnModelDlc.so, with --dlc_path")
    add("config_file", "FILE", "backend extensions and context options, as JSON or YAML")
    add("op_packages", "LIST", "path:provider[:target], with commas between them")
    add("validate_binary", None, "always done: a binary's metadata and checksum are checked")
    add("use_mmap", None, "map the binary in place of reading it")

    group = parser.add_argument_group("inputs")
    add("input_list", "FILES", "a list for each graph, with commas between them; __ skips one")
    add("use_native_input_files", None, "files hold the graph's own types, not float32")
    add("native_input_tensor_names", "NAMES", "the same for some inputs: graph:a,b;graph:c")
    add("input_data_type", "TYPE", "float or native", choices=("float", "native"))
    add("batch_multiplier", "K", "run K times the graph's batch at once", type=count)
    add("max_input_cache_tensor_sets", "N", "inputs kept between rounds; -1 is all", type=sets)
    add("max_input_cache_size_mb", "MB", "the same by size (default 64)", type=size)

    group = parser.add_argument_group("outputs")
    add("output_dir", "FOLDER", "default ./output", default="output")
    add("use_native_output_files", None, "write the graph's own types, not float32")
    kinds = ("float_only", "native_only", "float_and_native")
    add("output_data_type", "TYPE", "float_only or native_only", choices=kinds)
    add("keep_num_outputs", "N", "write only the first N results", type=whole)
    add("debug", None, "write every layer's output")
    add("set_output_tensors", "NAMES", "write these too: a,b or graph:a,b;graph:c or a .txt file")

    group = parser.add_argument_group("execution")
    add("num_inferences", "N", "cycle through the list for N inferences", type=count)
    add("duration", "SECONDS", "cycle through the list for this long", type=positive)
    add("fps", "RATE", "start at most this many inferences a second", type=positive)
    add("timeout", "MICROSECONDS", "the limit for an inference", type=count)
    add("retrieve_context_timeout", "MICROSECONDS", "the limit for loading", type=count)
    add("synchronous", None, "read, run and write in turn (the default)")
    add("asynchronous", None, "overlap reading, running and writing")
    add("perf_profile", "NAME", "burst, balanced, power_saver and others")
    add("shared_buffer", None, "keep inputs and outputs in memory that the NPU shares")
    add("platform_options", "PAIRS", "key:value;key:value")
    add("device_options", "PAIRS", "device_id:N;core_id:N")
    add("profiling_level", "LEVEL", "client, basic, detailed or backend")
    add("profiling_option", "OPTION", "optrace")
    add("log_level", "LEVEL", "error, warn, info or verbose")

    group = parser.add_argument_group("beyond qnn-net-run")
    add("soc_details", "SPEC", "the chip to emulate, as in chipset:SM8750")
    add("allow_cpu_fallback", None, "let the CPU run what the NPU cannot")
    add("verify", "WHEN", "compare results with the CPU's: auto, first, always or off")

    parser.add_argument("--model_prefix", help=argparse.SUPPRESS, default="QnnModel")
    for name in _REFUSED:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS, nargs="?", const=True)
    return parser


def parse_flags(arguments: Sequence[str], program: str) -> argparse.Namespace:
    """Parse the flags, and check every rule about them alone."""
    parser = _make_parser(program)
    flags, unknown = parser.parse_known_args(arguments or ["--help"])
    if unknown:
        word = unknown[0]
        if not word.startswith("-"):
            raise ArgumentError(f"{word!r} belongs to no flag. Put commas between a flag's values.")
        known = [f"--{name}" for name in vars(flags)]
        raise ArgumentError(f"Unknown flag {word!r}. {suggest(word.partition('=')[0], known)}")
    for name, remedy in _REFUSED.items():
        if getattr(flags, name) is not None:
            raise UnsupportedError(f"--{name} is not supported. {remedy}")
    if flags.model_prefix != "QnnModel":
        raise UnsupportedError("--model_prefix is not supported: model libraries are not run.")
    if flags.output_data_type == "float_and_native":
        raise UnsupportedError(
            "--output_data_type float_and_native is not supported. Run once with "
            "--use_native_output_files and once without, into the same --output_dir."
        )
    for name in ("backend", "input_list"):
        if not getattr(flags, name):
            parser.error(f"the flag --{name} is required")
    for pair in (
        ("retrieve_context", "model"),
        ("retrieve_context", "dlc_path"),
        ("debug", "set_output_tensors"),
        ("synchronous", "asynchronous"),
        ("use_native_input_files", "native_input_tensor_names"),
        ("use_native_input_files", "input_data_type"),
        ("input_data_type", "native_input_tensor_names"),
        ("use_native_output_files", "output_data_type"),
        ("max_input_cache_tensor_sets", "max_input_cache_size_mb"),
    ):
        if all(getattr(flags, name) not in (None, False) for name in pair):
            raise ArgumentError(f"--{pair[0]} and --{pair[1]} exclude each other. Give only one.")
    flags.use_native_input_files |= flags.input_data_type == "native"
    flags.use_native_output_files |= flags.output_data_type == "native_only"
    return flags


def split_items(text: str | None, separator: str = ",") -> list[str]:
    return [item for part in (text or "").split(separator) if (item := part.strip())]


def list_model_paths(flags: argparse.Namespace) -> list[str]:
    paths = [flags.retrieve_context] if flags.retrieve_context else []
    for model in split_items(flags.model):
        if "QnnModelDlc" in PureWindowsPath(model).name:
            continue
        if model.lower().endswith((".so", ".dll")):
            raise UnsupportedError(
                f"{model} is a model library, and those are not run. Give --model the ONNX model "
                "that it was built from, or give --dlc_path or --retrieve_context."
            )
        paths.append(model)
    paths += split_items(flags.dlc_path)
    if not paths:
        raise ArgumentError(
            "There is no model to run. Give --retrieve_context, --dlc_path or --model."
        )
    return paths


def parse_backend(text: str) -> tuple[str, Path | None]:
    """Parse --backend. A library's bare name is the installed one, unless it lies here."""
    name = PureWindowsPath(text).name
    short = re.sub(r"^(lib)?qnn|\.(so|dll)[.\d]*$|_", "", name.lower())
    if short in ("saver", "ir"):
        raise UnsupportedError(
            f"--backend {text} records calls and computes no results. To record an ONNX model's, "
            f"use `qairt run --provider QNN --provider-option backend_type={short}`."
        )
    stems = {spec.library_stem.lower(): spec.name for spec in BACKENDS.values()}
    if (backend := stems.get(short)) is None:
        choices = [*BACKENDS, *(name_library(spec.library_stem) for spec in BACKENDS.values())]
        raise ArgumentError(
            f"--backend {text} is no known backend. {suggest(name, choices)} For a library of "
            "another name, give its backend, and its path in QAIRT_<BACKEND>_LIBRARY."
        )
    if "." in name and Path(text).is_file():
        return backend, Path(text).absolute()
    if name != text:
        raise ArgumentError(
            f"--backend {text} does not exist. Correct the path, or give `--backend {backend}` "
            "for the installed library."
        )
    return backend, None


def parse_names_by_graph(
    flag: str, text: str | None, graphs: Sequence[str]
) -> dict[str, list[str]]:
    """Parse `a,b` for a single graph, `graph:a,b;graph:c`, or a .txt file that holds either."""
    if text and text.lower().endswith(".txt"):
        text = read_text(text).replace("\n", ";")
    names: dict[str, list[str]] = {}
    for part in split_items(text, ";"):
        # Names of graphs and of tensors may both hold colons.
        graph = max((g for g in graphs if part.startswith(f"{g}:")), key=len, default=None)
        if graph is not None:
            names.setdefault(graph, []).extend(split_items(part[len(graph) + 1 :]))
        elif len(graphs) == 1:
            names.setdefault(graphs[0], []).extend(split_items(part))
        else:
            raise ArgumentError(
                f"--{flag}: {part!r} does not begin with a graph's name and a colon. "
                f"{suggest(part.partition(':')[0], graphs)}"
            )
    return names


def make_execution_fields(flags: argparse.Namespace, backend: str) -> dict[str, Any]:
    """Give the ExecutionConfig fields that hold for every graph. Flags beat the config file."""
    from qairt.api._backend_json import read_config_fields
    from qairt.api.common.backends.htp.config import HtpMemoryConfig

    fields: dict[str, Any] = {"backend": backend, "synchronous": not flags.asynchronous}
    if flags.config_file:
        fields |= read_config_fields(flags.config_file, backend)
        # One file serves Qualcomm's compiler and its runner, and each reads its own part.
        fields.pop("compiler_custom_configs", None)
    for name in _SAME_NAMES:
        if (value := getattr(flags, name)) is not None and value is not False:
            fields[name] = value
    if flags.perf_profile and flags.perf_profile.lower() != "custom":
        for device in fields.get("device_custom_configs", ()):
            for core in getattr(device, "cores", None) or ():
                core.perf_profile = None
    if flags.use_native_output_files:
        fields["use_native_output_data"] = True
    if flags.op_packages:
        fields["op_packages"] = split_items(flags.op_packages)
    if flags.timeout:
        fields["timeout"] = flags.timeout / 1e6
    if flags.shared_buffer:
        fields["memory_custom_config"] = HtpMemoryConfig(mem_type="shared_buffer")
    if flags.device_options:
        _set_device(fields, flags.device_options, backend)
    return fields


def _set_device(fields: dict[str, Any], text: str, backend: str) -> None:
    from qairt.api.common.backends.htp.config import HtpDeviceConfig, HtpDeviceCoreConfig

    if not BACKENDS[backend].per_chip:
        raise UnsupportedError(f"--device_options is for HTP, not {backend}. Leave it out.")
    device = fields.setdefault("device_custom_configs", [HtpDeviceConfig()])[0]
    for pair in split_items(text, ";"):
        option = re.fullmatch(r"(device_id|core_id)\s*:\s*(\d{1,9})", pair)
        if option is None:
            raise ArgumentError(f"--device_options has {pair!r}. Expected device_id:N;core_id:N.")
        if option[1] == "device_id":
            device.device_id = int(option[2])
        else:
            device.cores = device.cores or [HtpDeviceCoreConfig()]
            device.cores[0].core_id = int(option[2])
