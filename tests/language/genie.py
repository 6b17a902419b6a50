"""Runs a saved folder with the Genie library of Qualcomm's wheel, through its documented C API.

    python tests/language/genie.py FOLDER MAX_NEW_TOKENS PROMPT

It prints the reply as JSON, on the last line. Genie needs a process of its own, in that folder.
"""

import ctypes
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

_WHOLE_SENTENCE = 0
_OnText = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)


def find_libraries():
    return Path(importlib.util.find_spec("onnxruntime_qnn").origin).parent


def ask_genie(folder, prompt, max_new_tokens):
    """Give the text with which Genie continues a prompt."""
    done = subprocess.run(
        [sys.executable, __file__, folder, str(max_new_tokens), prompt],
        env=os.environ | {"LD_LIBRARY_PATH": str(find_libraries())},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def main(folder, max_new_tokens, prompt):
    os.chdir(folder)
    genie, pieces = ctypes.CDLL(str(find_libraries() / "libGenie.so")), []

    def call(function, *arguments):
        # Positive codes are warnings.
        if (status := getattr(genie, function)(*arguments)) < 0:
            sys.exit(f"{function} gave {status}")

    config, dialog = ctypes.c_void_p(), ctypes.c_void_p()
    text = Path("genie_config.json").read_bytes()
    call("GenieDialogConfig_createFromJson", text, ctypes.byref(config))
    call("GenieDialog_create", config, ctypes.byref(dialog))
    call("GenieDialog_setMaxNumTokens", dialog, int(max_new_tokens))
    on_text = _OnText(lambda piece, *_: pieces.append(piece or b""))
    call("GenieDialog_query", dialog, prompt.encode(), _WHOLE_SENTENCE, on_text, None)
    call("GenieDialog_free", dialog)
    ctypes.CDLL(None).fflush(None)
    print(f"\n{json.dumps(b''.join(pieces).decode(errors='replace'))}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
