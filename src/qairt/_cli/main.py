"""The `qairt` command. Only the module of the command that runs is imported."""

import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from qairt._core.errors import QairtError, suggest
from qairt._version import __version__

if TYPE_CHECKING:
    import typer

COMMANDS = {
    "run": "Run a model, and show or save its outputs",
    "generate": "Run a language model: answer a prompt, or chat",
    "compile": "Compile models or DLCs for a chip",
    "quantize": "Quantize a model with calibration data or encodings",
    "check": "Say what would keep a model from running right on the NPU",
    "compare": "Find the layer where the NPU's numbers leave the CPU's",
    "estimate": "Give Qualcomm's estimate of a model's time on a chip",
    "profile": "Show where a model's time goes, node by node",
    "bench": "Measure a model's load time and latency",
    "inspect": "Show the graphs, tensors, chip and SDK of a file",
    "net-run": "Run a qnn-net-run command line",
    "devices": "List the devices that adb sees, or clean one",
    "fetch-runtime": "Download Qualcomm's libraries for a device's platform",
    "providers": "List ONNX Runtime's execution providers, and which are usable here",
    "chips": "List the known chips",
    "doctor": "Show versions and libraries, and test the NPU",
}
_FLAGS = {
    "allow_cpu_fallback": "--allow-cpu-fallback",
    "constant_inputs": "--constant",
    "calibration_texts": "--calibration-text",
    "context_length": "--context-length",
    "define_symbol": "--dim",
    "end_at": "--end-at",
    "start_at": "--start-at",
    "input_tensor_config": "--shape",
    "soc_details": "--chip",
    "vtcm_size_in_mb": "--vtcm",
}
_UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
_USAGE_ERROR, _INTERRUPTED = 2, 130


def _format_help() -> str:
    commands = "\n".join(f"  {name:<15}{summary}" for name, summary in COMMANDS.items())
    return (
        "Usage: qairt COMMAND [OPTIONS]\n\n  Run models on Qualcomm's Hexagon NPU.\n\n"
        f"Commands:\n{commands}\n\n`qairt COMMAND --help` shows a command's options, and "
        "`qairt --version` the version."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("--help", "-h", "help", "--version"):
        print(f"open-qairt {__version__}" if name == "--version" else _format_help())
        sys.exit(0)
    if name not in COMMANDS:
        print(f"error: qairt has no command {name!r}. {suggest(name, COMMANDS)}", file=sys.stderr)
        sys.exit(_USAGE_ERROR)

    with print_plainly(name):
        make_app(name)(rest, prog_name=f"qairt {name}")


def make_app(name: str) -> "typer.Typer":
    """Make a command of its module's function `command`, and of any `subcommands`."""
    import typer

    from qairt._cli import options

    module = importlib.import_module(f"qairt._cli.{name.replace('-', '_')}")
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    if hasattr(module, "subcommands"):
        app.callback(invoke_without_command=True)(module.command)
        for subcommand in module.subcommands:
            app.command()(subcommand)
    else:
        settings = _UNPARSED if name == "net-run" else None
        app.command(context_settings=settings)(options.spread_groups(module.command))
    return app


def _translate_options(message: str, command: str) -> str:
    """Say what a command calls the options that an error names in Python's words."""
    import typer

    parameters = typer.main.get_command(make_app(command)).params
    own = {flag for parameter in parameters for flag in parameter.opts}
    named = [f"{word} is {f}" for word, f in _FLAGS.items() if word in message and f in own]
    return f"\nOn the command line, {', '.join(named)}." if named else ""


@contextlib.contextmanager
def print_plainly(command: str | None = None) -> Iterator[None]:
    """Print warnings and errors as messages, without a traceback or a source line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Through a pipe, Windows has a code page that cannot spell every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            yield
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            # The reader has had enough; without this, the last flush would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (QairtError, OSError) as error:
            flags = _translate_options(str(error), command) if command else ""
            print(f"error: {error}{flags}", file=sys.stderr)
            sys.exit(1)
        except ValueError as error:
            from pydantic import ValidationError

            if not isinstance(error, ValidationError):
                raise
            for problem in error.errors():
                field = ".".join(str(part) for part in problem["loc"][:1])
                message = problem["msg"].removeprefix("Value error, ")
                print(f"error: {f'{field}: ' if field else ''}{message}", file=sys.stderr)
            sys.exit(1)
