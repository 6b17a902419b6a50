"""Reading a device's log, and picking lines from it by time and text."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

from qairt._core.errors import ArgumentError, DeviceError, suggest
from qairt._targets.remote.address import System
from qairt._targets.remote.transport import Transport, describe_status, take_last_lines

MAX_LOG_BYTES = 128 << 20
_KEYWORDS = ("date_range", "log_filter", "max_lines", "use_device_time_hint")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

# logcat writes "12-25 ", slog2info "Dec 25 ", and the journal and our Windows script "2026-12-25T".
_STAMP = re.compile(
    rf"(?:(\d{{4}})-)?(\d\d|{'|'.join(_MONTHS)})[- ] ?(\d\d?)[T ]"
    r"(\d\d):(\d\d):(\d\d)(?:\.(\d{1,6}))?",
    re.ASCII,
)
_SINCE_BOOT = re.compile(r"\[ *(\d{1,9}\.\d{1,9})\]", re.ASCII)

_POSIX_CLOCK = 'echo "now=$(date +%Y-%m-%dT%H:%M:%S%z)"; echo "up=$(cat /proc/uptime 2>/dev/null)"'
_WINDOWS_CLOCK = "say \"now=$((Get-Date).ToString('o'))\""
_COMMANDS = {
    System.ANDROID: "logcat -d -v threadtime",
    System.LINUX: (
        'if [ -n "$(journalctl -q -n 1 --no-pager 2>/dev/null)" ]; then '
        "journalctl -q -n 100000 --no-pager -o short-iso-precise; else dmesg; fi"
    ),
    System.QNX: "slog2info",
    System.WINDOWS: (
        "Get-WinEvent -LogName System,Application -MaxEvents 5000|Sort-Object TimeCreated|"
        "ForEach-Object{say ($_.TimeCreated.ToString('o')+' '+$_.ProviderName+': '+"
        "($_.Message -replace '\\s+',' '))}"
    ),
}


def _parse_time(key: str, value: object) -> datetime | None:
    if value is None or isinstance(value, datetime):
        return value
    try:
        return datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise ArgumentError(
            f"date_range[{key!r}] is {value!r}. Give a datetime, or text such as "
            "'2026-05-26 14:30:00'."
        ) from None


@dataclass(frozen=True)
class LogQuery:
    """Which lines of a log to keep. Times without a zone are on the device's clock."""

    pattern: re.Pattern[str]
    start: datetime | None = None
    end: datetime | None = None
    max_lines: int | None = None
    time_hint: bool = False

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        if name := min(keywords.keys() - set(_KEYWORDS), default=None):
            raise ArgumentError(f"get_log has no keyword {name!r}. {suggest(name, _KEYWORDS)}")
        span = keywords.get("date_range") or {}
        if not isinstance(span, Mapping) or span.keys() - {"start", "end"}:
            raise ArgumentError(f"date_range is {span!r}. Give a dict with 'start', 'end' or both.")
        start, end = _parse_time("start", span.get("start")), _parse_time("end", span.get("end"))
        if start and end and bool(start.tzinfo) == bool(end.tzinfo) and start > end:
            raise ArgumentError(f"date_range starts at {start}, after its end at {end}. Swap them.")
        max_lines = keywords.get("max_lines")
        if max_lines is not None and (type(max_lines) is not int or max_lines < 0):
            raise ArgumentError(f"max_lines is {max_lines!r}. Give a whole number, 0 or more.")
        text = keywords.get("log_filter")
        try:
            pattern = re.compile("(?i)qnn|genie" if text is None else text)
            pattern.search("")
        except (re.error, TypeError) as error:
            raise ArgumentError(
                f"log_filter {text!r} is not a regular expression ({error}). "
                "For literal text, pass re.escape(text)."
            ) from None
        return cls(pattern, start, end, max_lines, bool(keywords.get("use_device_time_hint")))


class Clock(NamedTuple):
    """The device's time, in its own zone."""

    now: datetime
    seconds_up: float = 0.0

    def to_log_time(self, moment: datetime) -> datetime:
        in_zone = moment.astimezone(self.now.tzinfo or UTC) if moment.tzinfo else moment
        return in_zone.replace(tzinfo=None)

    def read_time(self, line: str) -> datetime | None:
        now = self.now.replace(tzinfo=None)
        try:
            if since_boot := _SINCE_BOOT.match(line):
                return now + timedelta(seconds=float(since_boot[1]) - self.seconds_up)
            if not (stamp := _STAMP.match(line)):
                return None
            month = _MONTHS.index(stamp[2]) + 1 if stamp[2] in _MONTHS else int(stamp[2])
            day, hour, minute, second = map(int, stamp.group(3, 4, 5, 6))
            is_last_year = (month, day) > (now.month, now.day + 1)
            year = int(stamp[1]) if stamp[1] else now.year - is_last_year
            return datetime(year, month, day, hour, minute, second, int(f"{stamp[7] or 0:0<6}"))
        except (ValueError, OverflowError):
            return None


def _read_clock(transport: Transport, system: System) -> Clock:
    reply = transport.run(_WINDOWS_CLOCK if system is System.WINDOWS else _POSIX_CLOCK)
    now, up = "".join(reply.values("now")), "".join(reply.values("up")).partition(" ")[0]
    try:
        return Clock(datetime.fromisoformat(now), float(up or 0))
    except ValueError:
        raise DeviceError(
            f"{transport.label} gave its time as {now!r}, so date_range cannot be applied. "
            "Call get_log without it."
        ) from None


def _filter_by_time(lines: list[str], query: LogQuery, clock: Clock) -> Iterator[str]:
    start = clock.to_log_time(query.start) if query.start else datetime.min
    end = clock.to_log_time(query.end) if query.end else datetime.max
    moment = None
    for line in lines:
        # A line without a time continues the one before it.
        moment = clock.read_time(line) or moment
        if moment is not None and start <= moment <= end:
            yield line


def select(log: bytes, query: LogQuery, clock: Clock | None) -> bytes:
    lines = [line.decode(errors="surrogateescape") for line in log.splitlines()]
    timely = lines if clock is None else _filter_by_time(lines, query, clock)
    matching = [line for line in timely if query.pattern.search(line)]
    if query.max_lines is not None:
        matching = matching[max(len(matching) - query.max_lines, 0) :]
    return "".join(f"{line}\n" for line in matching).encode(errors="surrogateescape")


def read_log(transport: Transport, system: System, query: LogQuery) -> bytes:
    clock = _read_clock(transport, system) if query.start or query.end else None
    command = _COMMANDS[system]
    if system is System.ANDROID and query.time_hint and query.start and clock:
        command += f" -t '{clock.to_log_time(query.start):%m-%d %H:%M:%S}.000'"
    reply = transport.run(command, limit=MAX_LOG_BYTES)
    if reply.status != 0:
        raise DeviceError(
            f"Cannot read the log of {transport.label}: "
            f"{take_last_lines(reply.errors) or 'the command ' + describe_status(reply.status)}\n"
            "Check the device's type, and log in as a user who may read its log."
        )
    return select(reply.output, query, clock)
