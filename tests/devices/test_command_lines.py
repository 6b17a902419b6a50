"""Text reaches a device's program as it is: by running sh, and by Windows' published rules."""

import base64
import re
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from qairt._core.errors import DeviceError
from qairt._targets.remote.address import System
from qairt._targets.remote.posix import PosixShell
from qairt._targets.remote.powershell import PowerShell
from qairt._targets.remote.runtime import make_search_paths

AWKWARD = [
    "a b",
    "it's",
    'say "hi"',
    "$(echo x)",
    "`echo x`",
    "a;b",
    "%PATH%",
    "dir\\",
    "\u2019",
    "",
]
texts = st.text(alphabet=" \t\n'\"\\$`();&|<>*?!#%^{}a\u2018\u2019\u201bé", max_size=8)
QUOTES = "'\u2018\u2019\u201a\u201b"
LITERAL = f"[{QUOTES}]((?:[^{QUOTES}]|[{QUOTES}]{{2}})*+)[{QUOTES}]"


def powershell_script(command_line):
    # Neither cmd.exe nor PowerShell gives any of these characters a meaning.
    assert re.fullmatch(r"[A-Za-z0-9 +/=-]{1,8191}", command_line)
    return base64.b64decode(command_line.split()[-1]).decode("utf-16-le")


def literal_value(body):
    return re.sub(f"[{QUOTES}]([{QUOTES}])", r"\1", body)


def windows_arguments(line):
    """Split as Microsoft's C runtime does."""
    arguments, current, is_quoted = [], None, False
    for slashes, character in re.findall(r"(?s)(\\*)(.)", line + " "):
        if character == '"':
            current = (current or "") + slashes[::2][: len(slashes) // 2] + '"' * (len(slashes) % 2)
            is_quoted ^= len(slashes) % 2 == 0
        elif character in " \t" and not is_quoted:
            arguments += [(current or "") + slashes] * (current is not None or bool(slashes))
            current = None
        else:
            current = (current or "") + slashes + character
    return arguments


@given(st.lists(texts, min_size=1, max_size=4))
@example(AWKWARD)
def test_sh_passes_arguments_and_variables_unchanged(arguments):
    shell = PosixShell("")
    show = ["sh", "-c", 'printf "%s\\0" "$CDSP_LIBRARY_PATH" "$@"', "sh", *arguments]
    line = shell.wrap(shell.launch(show, "/", make_search_paths(arguments[:1], System.QNX)))
    output = subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout
    assert output.decode().partition("\n")[2].split("\0")[:-1] == [arguments[0], *arguments]


@given(texts, texts, st.lists(texts, max_size=4))
@example("C:/it's/a.exe", "C:/$(x) y", AWKWARD)
def test_powershell_passes_arguments_unchanged(program, folder, arguments):
    shell = PowerShell()
    script = powershell_script(
        shell.wrap(shell.launch([program, *arguments], folder, {"PATH": [folder]}))
    )
    _stop, _progress, path, started, line, working = map(literal_value, re.findall(LITERAL, script))
    assert (path, started, working) == (f"{folder};", program, folder)
    assert windows_arguments(line) == arguments


@given(texts.filter(bool))
def test_powershell_keeps_every_path_inside_a_literal(text):
    shell = PowerShell()

    def code(text):
        scripts = [
            *(method(text) for method in (shell.claim_folder, shell.make_folder, shell.remove)),
            *(method(text) for method in (shell.list_sizes, shell.list_first_results)),
            shell.copy_known(text, text, text, text),
            shell.digest(text, text, text),
            shell.publish(text, text),
        ]
        return [re.sub(LITERAL, "''", script) for script in scripts]

    assert code(text) == code("plain")


def test_a_command_too_long_for_windows_is_refused():
    with pytest.raises(DeviceError, match="Windows takes 8191"):
        PowerShell().wrap("x" * 4000)


def test_our_libraries_come_before_the_devices_own():
    shell = PosixShell("")
    show = ["sh", "-c", 'echo "$LD_LIBRARY_PATH $ADSP_LIBRARY_PATH"']
    script = shell.launch(show, "/", make_search_paths(["/ours"], System.ANDROID))
    theirs = {"LD_LIBRARY_PATH": "/theirs", "ADSP_LIBRARY_PATH": "/theirs", "PATH": "/usr/bin:/bin"}
    libraries, skeletons = subprocess.check_output(["sh", "-c", script], env=theirs).split()
    assert libraries == b"/ours:/theirs"
    assert re.fullmatch(rb"/ours;/vendor/[^:]*;/theirs", skeletons)


@pytest.mark.parametrize(("given", "expected"), [({}, ""), ({"DSP_LIBRARY_PATH": "/a"}, "/o w;/a")])
def test_the_path_that_fastrpc_prefers_is_extended_only_where_it_is_set(given, expected):
    shell, search = PosixShell(""), {"ADSP_LIBRARY_PATH": ["/o w"]}
    line = shell.wrap(shell.launch(["sh", "-c", 'echo "$DSP_LIBRARY_PATH"'], "/", search))
    printed = subprocess.check_output(line, shell=True, env={"PATH": "/usr/bin:/bin"} | given)
    assert printed.decode().splitlines()[1] == expected
