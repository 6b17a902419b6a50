"""On Windows, QNN and its provider take only short paths in ASCII, which a user's may not be."""

import ctypes
import sys

# Of Windows' 260 characters, this leaves room for the names that the provider makes up.
_SHORT_PATH = 160


def is_beyond_qnn(path: str) -> bool:
    return sys.platform == "win32" and not (path.isascii() and len(path) < _SHORT_PATH)


def shorten_folder(path: str) -> str:
    """Give a library's path with its folder's old MS-DOS name, if it needs one and has one."""
    if sys.platform == "win32" and is_beyond_qnn(path):
        folder, _, name = path.replace("/", "\\").rpartition("\\")
        short = ctypes.create_unicode_buffer(_SHORT_PATH)
        if 0 < ctypes.windll.kernel32.GetShortPathNameW(folder, short, len(short)) < len(short):
            return f"{short.value}\\{name}"
    return path
