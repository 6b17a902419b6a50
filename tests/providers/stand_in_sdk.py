"""An SDK in which Qualcomm's HTP emulator goes by the names of the libraries that are not public.

Run as a program, this is its `qnn-context-binary-generator` and its `qnn-net-run`. Both note how
they were called, and then do the work on the emulator.
"""

import json
import os
import shlex
import sys
from pathlib import Path

import onnxruntime_qnn

WHEEL = Path(onnxruntime_qnn.LIB_DIR_FULL_PATH)
PLATFORM = "x86_64-linux-clang"
GENERATOR, NET_RUN = "qnn-context-binary-generator", "qnn-net-run"


class Sdk:
    def __init__(self, root):
        self.root, self.lib, self.bin = root, root / "lib" / PLATFORM, root / "bin" / PLATFORM
        self.lib.mkdir(parents=True)
        self.bin.mkdir(parents=True)
        (self.lib / "libQnnSystem.so").symlink_to(WHEEL / "libQnnSystem.so")
        (self.lib / "libQnnModelDlc.so").touch()
        # The emulator finds its C++ runtime relative to its own path.
        (root / "lib/onnxruntime_qnn.libs").symlink_to(WHEEL.with_name("onnxruntime_qnn.libs"))
        for stem in ("Aic", "HtpMcp", "Lpai", "Cpu"):
            (self.lib / f"libQnn{stem}.so").symlink_to(WHEEL / "libQnnHtp.so")
            (self.lib / f"libQnn{stem}NetRunExtensions.so").touch()
        for tool in (GENERATOR, NET_RUN):
            command = shlex.join([sys.executable, __file__, str(root), tool])
            self.replace(tool, f'exec {command} "$@"')

    def replace(self, tool, script):
        (self.bin / tool).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / tool).chmod(0o755)

    def calls(self, tool):
        """The flags of each call, with `reader` and `options` from its config file."""
        log = self.root / f"{tool}.log"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def _flags(arguments):
    flags, name = {}, None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            flags[name] = value if equals else None
        else:
            flags[name] = argument
    return flags


def _generate(flags):
    from qairt._protocol.messages import Compile, Dlc, Libraries
    from qairt._protocol.options import EngineOptions
    from qairt._worker.qnn.prepare import compile_binary

    folder = Path(flags["output_dir"])
    request = Compile(
        tuple(Dlc(path) for path in flags["dlc_path"].split(",")),
        Libraries(flags["backend"], str(WHEEL / "libQnnSystem.so")),
        57,
        EngineOptions(),
        str(folder / f"{flags['binary_file']}.bin"),
    )
    binary = compile_binary(request)
    if "backend_binary" in flags:
        (folder / f"{flags['backend_binary']}.bin").write_bytes(b"the card's program")
    return [graph.name for graph in binary.graphs]


def _main(root, tool, *arguments):
    flags = _flags(arguments)
    noted = dict(flags)
    if config := flags.pop("config_file", None):
        extensions = json.loads(Path(config).read_text())["backend_extensions"]
        noted["reader"] = Path(extensions["shared_library_path"]).name
        noted["options"] = json.loads(Path(extensions["config_file_path"]).read_text())
    if tool == GENERATOR:
        noted["graphs"] = _generate(flags)
    with Path(root, f"{tool}.log").open("a") as log:
        print(json.dumps(noted), file=log)
    if tool == NET_RUN:
        flags["backend"] = WHEEL / "libQnnHtp.so"
        program = str(Path(sys.executable).with_name("qairt-net-run"))
        rest = [f"--{name}" + (f"={value}" if value else "") for name, value in flags.items()]
        os.execv(program, [program, *rest])


if __name__ == "__main__":
    _main(*sys.argv[1:])
