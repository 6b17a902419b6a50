import sys

import pytest

from qairt._protocol import platforms


@pytest.mark.parametrize(
    ("processor", "machine", "build", "expected"),
    [
        ("AMD64 Family 25", "AMD64", "AMD64", "windows-x86_64"),
        ("ARMv8 (64-bit) Family 8", "ARM64", "ARM64", "windows-arm64"),
        # An x64 Python on a Snapdragon; before 3.12 it is told that the machine is AMD64.
        ("ARMv8 (64-bit) Family 8", "AMD64", "AMD64", "windows-arm64ec"),
        ("ARMv8 (64-bit) Family 8", "ARM64", "AMD64", "windows-arm64ec"),
    ],
)
def test_which_windows_this_is(monkeypatch, processor, machine, build, expected):
    with monkeypatch.context() as patch:
        patch.setenv("PROCESSOR_IDENTIFIER", processor)
        patch.setattr("platform.machine", lambda: machine)
        patch.setattr(sys, "version", f"3.11.9 [MSC v.1938 64 bit ({build})]")
        patch.setattr(sys, "platform", "win32")
        found = platforms.detect_platform(), platforms.name_extension_library("HtpMcp")
    assert found == (expected, "QnnHtpMcpNetRunExtensions.dll")


@pytest.mark.parametrize(("glibc", "best"), [("2.35", "gcc11.2"), ("2.31", "gcc9.4")])
def test_a_board_takes_the_build_that_its_c_library_runs(monkeypatch, tmp_path, glibc, best):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
    assert platforms.list_sdk_folders(tmp_path)[0].name.endswith(best)
