"""Scripts for the `sh` of Android (mksh, toybox), Linux (dash, busybox) and QNX (ksh)."""

import shlex
from collections.abc import Mapping, Sequence
from shlex import quote

from qairt._targets.remote.shell import START_MARK, Shell

# The DSP's loader splits its path at semicolons on every system.
_DSP_VARIABLES = ("ADSP_LIBRARY_PATH", "CDSP_LIBRARY_PATH")
_PYTHONS = "python3 python3.14 python3.13 python3.12 python3.11 python3.10"


class PosixShell(Shell):
    """A POSIX shell. `parents` is shell text: the places to try for our folder, in order."""

    def __init__(self, parents: str) -> None:
        self._parents = parents

    def wrap(self, script: str) -> str:
        # With `exit` last, sh outlives the program and reports a fatal signal as 128 + its number.
        body = f"echo {START_MARK}$$; umask 077; {script or ':'}; exit $?"
        return f"exec sh -c {quote(body)}"

    def kill(self, process_id: int) -> str:
        return f"kill -9 -{process_id} || kill -9 {process_id}"

    def launch(
        self, arguments: Sequence[str], folder: str, search: Mapping[str, Sequence[str]]
    ) -> str:
        steps = [f"cd {quote(folder)}"]
        for name, folders in search.items():
            separator = ";" if name in _DSP_VARIABLES else ":"
            former = f'"${{{name}:+{separator}${name}}}"'
            steps += [f"{name}={quote(separator.join(folders))}{former}", f"export {name}"]
        if folders := search.get("ADSP_LIBRARY_PATH", ()):
            # Where this is set, FastRPC reads it in place of the other.
            ours = f'{quote(";".join(folders))}";$DSP_LIBRARY_PATH"'
            steps.append(f'{{ [ -z "${{DSP_LIBRARY_PATH+set}}" ] || DSP_LIBRARY_PATH={ours}; }}')
        return " && ".join([*steps, shlex.join(arguments)])

    def survey(self) -> str:
        return (
            'exec 2>/dev/null; echo "machine=$(uname -m)"; '
            'echo "glibc=$(getconf GNU_LIBC_VERSION)"; '
            f'for p in {_PYTHONS}; do p=$(command -v $p) && echo "python=$p"; done; '
            'echo "chip=$(getprop ro.soc.model)"; '
            'echo "chip=$(cat /sys/devices/soc0/machine)"; '
            "echo \"chip=$(tr '\\000' ' ' </proc/device-tree/compatible)\"; "
            'echo "chip=$(getprop ro.board.platform)"; '
            '[ "$(uname -s)" != QNX ] || { echo "chip=$(uname -m)"; echo "qnx=$(uname -r)"; }'
        )

    def claim_folder(self, parent: str | None) -> str:
        return (
            f"for p in {quote(parent) if parent else self._parents}; do "
            'd="$p/qairt-device-$(id -u)"; mkdir -p -- "$d" || continue; '
            'if [ -L "$d" ] || [ ! -O "$d" ]; then '
            'printf "%s is a link, or belongs to another user\\n" "$d" >&2; continue; fi; '
            'cd -- "$d" && chmod 700 . || continue; '
            # What an interrupted process left behind.
            "find tmp/* -prune -mtime +1 -exec rm -rf {} + 2>/dev/null; "
            'printf "folder=%s\\n" "$PWD"; exit 0; done; false'
        )

    def make_folder(self, folder: str) -> str:
        return f"mkdir -p {quote(folder)}"

    def remove(self, folder: str) -> str:
        return f"rm -rf {quote(folder)}"

    def list_sizes(self, folder: str) -> str:
        return (
            f"cd {quote(folder)} 2>/dev/null || exit 0; touch . 2>/dev/null; echo size=0; "
            "for f in ./* ./.[!.]*; do "
            '[ -f "$f" ] && [ -s "$f" ] && echo size=$(wc -c <"$f"); done; :'
        )

    def idle(self) -> str:
        return "read -r line"

    def pin(self, root: str, holder: int, keys: Sequence[str]) -> str:
        folder = quote(f"{root}/pins")
        return (
            f"kill -0 {holder} 2>/dev/null || exit 0; mkdir -p {folder} && cd {folder} || exit; "
            f'for k in {shlex.join(keys)}; do : >"$k.{holder}"; done; echo holder={holder}'
        )

    def unpin(self, root: str, holder: int, keys: Sequence[str]) -> str:
        return f"cd {quote(root)}/pins && rm -f {shlex.join(f'{key}.{holder}' for key in keys)}"

    def list_sets(self, root: str) -> str:
        return (
            f'cd {quote(root)} || exit; for p in pins/*.*; do [ -f "$p" ] || continue; '
            'if kill -0 "${p##*.}" 2>/dev/null; then echo "pin=${p#*/}"; else rm -f "$p"; fi; '
            'done; set -- $(ls -td [0-9a-f]* 2>/dev/null); [ $# = 0 ] || du -sk "$@" 2>/dev/null | '
            'while read -r size name; do echo "set=$size $name"; done'
        )

    def evict(self, root: str, keys: Sequence[str]) -> str:
        # Whoever pins a set looks for it afterwards, so it is moved first and then checked again.
        return (
            f'cd {quote(root)} && mkdir -p tmp || exit; pinned() {{ [ -e "$1" ]; }}; '
            f'for k in {shlex.join(keys)}; do pinned pins/"$k".* && continue; t="tmp/$k.$$"; '
            'mv "$k" "$t" 2>/dev/null || continue; '
            'if pinned pins/"$k".* && [ ! -d "$k" ]; then mv "$t" "$k"; fi; rm -rf "$t"; done'
        )

    def list_first_results(self, folder: str) -> str:
        return (
            f"cd {quote(folder)} && find Result_0 ./*/Result_0 -type f 2>/dev/null | "
            'while IFS= read -r f; do printf "file=%s\\n" "${f#./}"; done'
        )

    def copy_known(self, root: str, tag: str, name: str, folder: str) -> str:
        return (
            f'for t in {quote(root)}/*/{quote(tag)}; do [ -f "$t" ] && '
            f'cp "${{t%/*}}"/{quote(name)} {quote(folder)}/ 2>/dev/null && break; done; :'
        )

    def digest(self, folder: str, name: str, tag: str) -> str:
        file = quote(f"{folder}/{name}")
        return (
            f"[ -f {file} ] || exit 0; : >{quote(f'{folder}/{tag}')}; "
            f'echo "sha256=$(sha256sum <{file} 2>/dev/null)"'
        )

    def publish(self, partial: str, folder: str) -> str:
        # Should `folder` appear just before the mv, `partial` lands inside it.
        strays = f"{quote(partial)} {quote(folder + partial[partial.rindex('/') :])}"
        return (
            f"chmod -R 700 {quote(partial)} && "
            f"{{ [ -d {quote(folder)} ] || mv {quote(partial)} {quote(folder)}; }} && "
            f"rm -rf {strays}"
        )

    def write_file(self, path: str) -> str:
        return f"cat >{quote(path)}"

    def read_file(self, path: str) -> str:
        return f"cat {quote(path)}"
