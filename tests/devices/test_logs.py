from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qairt._core.errors import ArgumentError, DeviceError
from qairt._targets.remote.failures import diagnose
from qairt._targets.remote.logs import Clock, LogQuery, select
from qairt.api.configs.device import Device
from tests.devices.rig.device import write_script

CLOCK = Clock(datetime(2026, 1, 1, 12, tzinfo=timezone(timedelta(hours=2))), seconds_up=7200)
LOG = b"""--------- beginning of main
12-31 23:59:59.000  1  1 I QnnDsp  : old
01-01 10:00:00.500  1  1 E QnnDsp  : bad \xff byte
    its second line, about QNN
01-01 11:00:00.000  1  1 I Camera  : other
01-01 11:30:00.000  1  1 I Genie   : new
"""


def last_words(**keywords):
    query = LogQuery.from_keywords(keywords)
    log = select(LOG, query, CLOCK if query.start or query.end else None)
    return [line.split()[-1].decode() for line in log.splitlines()]


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, "old byte QNN new"),
        ({"log_filter": "Camera|old"}, "old other"),
        ({"log_filter": "", "max_lines": 2}, "other new"),
        ({"max_lines": 0}, ""),
        ({"max_lines": 6}, "old byte QNN new"),
        ({"date_range": {"end": "2025-12-31T23:59:59"}}, "old"),
        ({"date_range": {"start": "2026-01-01", "end": datetime(2026, 1, 1, 11)}}, "byte QNN"),
        ({"date_range": {"start": datetime(2026, 1, 1, 9, tzinfo=UTC)}}, "new"),
    ],
)
def test_keywords_select_lines(keywords, expected):
    assert last_words(**keywords) == expected.split()


@pytest.mark.parametrize(
    "line",
    [
        "01-01 10:00:01.250  12  12 E logcat",
        "2026-01-01T10:00:01.250000+0200 board journal",
        "[    1.250000] dmesg",
        "Jan 01 10:00:01.250  slog2info",
        "2026-01-01T10:00:01.2500000+02:00 Windows",
    ],
)
def test_each_systems_times_are_read(line):
    assert CLOCK.read_time(line) == datetime(2026, 1, 1, 10, 0, 1, 250_000)


@given(st.from_regex(r"(\d{4}-)?\d\d-\d\d \d\d:\d\d:\d\d|\[\d+\.\d+\]") | st.text())
def test_any_line_has_a_time_or_none(line):
    assert isinstance(CLOCK.read_time(line), datetime | None)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"filter": "x"}, "Did you mean 'log_filter'"),
        ({"log_filter": "("}, "not a regular expression"),
        ({"log_filter": b"x"}, "not a regular expression"),
        ({"max_lines": -1}, "0 or more"),
        ({"date_range": {"from": "2026-01-01"}}, "'start', 'end' or both"),
        ({"date_range": {"start": "yesterday"}}, "Give a datetime"),
        ({"date_range": {"start": "2026-02-01", "end": "2026-01-01"}}, "Swap them"),
    ],
)
def test_bad_keywords_are_refused_before_connecting(keywords, message):
    with pytest.raises(ArgumentError, match=message):
        Device(type="ANDROID").get_log(**keywords)


def test_linux_reads_the_journal_or_else_dmesg(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    here = Device(type="X86_64_LINUX")
    write_script(tmp_path / "journalctl", "echo qnn in the journal")
    write_script(tmp_path / "dmesg", "echo qnn in dmesg")
    assert here.get_log() == b"qnn in the journal\n"
    write_script(tmp_path / "journalctl", ":")
    assert here.get_log() == b"qnn in dmesg\n"
    write_script(tmp_path / "dmesg", "echo Operation not permitted >&2; exit 1")
    with pytest.raises(DeviceError, match="log of this machine: Operation not permitted"):
        here.get_log()


@pytest.mark.parametrize(
    ("text", "code", "explanation"),
    [
        ("[ ERROR ] Could not create context from binary, err 5000", 5000, "another chip"),
        ("Failed to create context from binary with err 5005.", 5005, "VTCM"),
        ("Failed to parse platform config: 14001", 14001, "could not open the NPU"),
        ("Failed to load skel, error: 4000\nsetup failed: 14001", 14001, "libQnnHtpV75Skel.so. It"),
        ("libcdsprpc.so: cannot open shared object file", None, "FastRPC"),
        ('library "libcdsprpc.so" not found\nFailed to load skel', None, "FastRPC"),
        ("Loaded libcdsprpc.so\nFailed to load skel", None, "skeleton"),
        ("Error 0x80000406: cannot open libQnnLpaiSkel.so", None, "only a signed one"),
        ("Graph execution failed with error 1007", 1007, "restarts"),
        ("version `GLIBC_2.34' not found", None, "newer C library"),
        ("failed after 5000.2 ms to read /data/5005/x", None, None),
    ],
)
def test_known_failures_are_explained(text, code, explanation):
    found = diagnose(text, None, arch=75)
    assert found.code == code
    assert explanation in found.explanation if explanation else found.explanation is None
