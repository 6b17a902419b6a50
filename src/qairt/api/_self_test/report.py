"""The whole self-test, and a report of it that can be published."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from qairt._core.backends import HTP
from qairt._core.errors import ArgumentError, suggest
from qairt._targets.local import LOCAL
from qairt.api._doctor import examine_machine, has_floats
from qairt.api._placement import find_target
from qairt.api._self_test.cases import CASES, Case
from qairt.api._self_test.privacy import list_own_secrets, scrub
from qairt.api._self_test.runner import Bench

if TYPE_CHECKING:
    from qairt.api.configs.device import Device

_PUBLIC_FACTS = {
    "machine": ("system", "NPU"),
    "device": ("platform", "chip", "route", "onnxruntime"),
}


def run_self_test(
    device: "Device | None", only: Sequence[str], on_start: Callable[[str], None] | None
) -> dict[str, Any]:
    cases, found, target = _select(only), examine_machine(device), find_target(device)
    secrets = [*list_own_secrets(), *_list_secrets(device, found)]
    report: dict[str, Any] = {"versions": found["versions"]}
    for section, names in _PUBLIC_FACTS.items():
        if section in found:
            report[section] = {name: found[section][name] for name in names}
    if target.is_device:
        report["device"]["libraries"] = scrub(found["device"]["libraries"], secrets)
    report["first_run"] = {name: scrub(text, secrets) for name, text in found["self_test"].items()}
    started = all(text.startswith("passed") for text in found["self_test"].values())
    outcomes, emulated = [], None
    # Where one small model cannot run, the others would only repeat its error.
    if started:
        facts = target.find_facts(HTP)
        chip, emulated = facts.chip or LOCAL.find_default_chip(), facts.emulated
        chip = replace(chip, fp16=has_floats(chip))
        bench = Bench(device if target.is_device else None, chip, emulated)
        for case in cases:
            if on_start is not None:
                on_start(case.name)
            outcome = bench.run(case)
            outcomes.append(asdict(outcome) | {"reason": scrub(outcome.reason, secrets)})
    passed = started and all(outcome["status"] in ("passed", "skipped") for outcome in outcomes)
    return report | {"emulated": emulated, "passed": passed, "cases": outcomes}


def _select(only: Sequence[str]) -> list[Case]:
    cases = {case.name: case for case in CASES}
    for name in only:
        if name not in cases:
            raise ArgumentError(f"The self-test has no case {name!r}. {suggest(name, cases)}")
    return [cases[name] for name in dict.fromkeys(only or cases)]


def _list_secrets(device: "Device | None", found: dict[str, dict[str, Any]]) -> list[str]:
    words = [found["machine"]["QAIRT_SDK_ROOT"], found["machine"]["cache"]]
    if device is not None and "device" in found:
        info, folder = device.info, found["device"]["folder"]
        # The folder is named after a user on Windows, and elsewhere after a number.
        owner = folder.rpartition("qairt-device-")[2]
        words += [found["device"]["device"], folder, None if owner.isdigit() else owner]
        if info.identifier is not None:
            words += [info.identifier.serial_id, info.identifier.hostname]
        if info.credentials is not None:
            login = info.credentials
            words += [login.username, login.password, login.key_file]
        if info.transport == "ssh":
            from qairt._targets.remote.ssh_config import read_settings
            from qairt.api.configs._device_target import make_ssh_address

            settings = read_settings(make_ssh_address(info))
            words += [settings.host, settings.user, settings.host_key_alias]
    return list(filter(None, words))
