"""Votes for the HTP's clocks and sleep, as long as a program is loaded."""

import struct
from ctypes import byref, c_uint32
from typing import NamedTuple

from ..._protocol.options import EngineOptions
from . import abi
from .backend import Backend

_DCVS, _RPC_LATENCY, _RPC_POLLING = 1, 2, 3
_POWER_SAVER_MODE, _PERFORMANCE_MODE = 4, 16
_OFF, _SVS2, _SVS, _SVS_PLUS = 16, 48, 64, 80
_NOMINAL, _NOMINAL_PLUS, _TURBO, _MAX = 96, 112, 128, 160


class _Vote(NamedTuple):
    """The clock and sleep settings of one performance profile."""

    voltage_corner: int
    sleep_latency_us: int = 1000
    scales_with_load: bool = True
    mode: int = _PERFORMANCE_MODE
    polling_us: int | None = None


# The settings that ONNX Runtime's QNN provider gives to the same names. `default` has none.
_VOTES = {
    "burst": _Vote(_MAX, 40, scales_with_load=False, polling_us=9999),
    "sustained_high_performance": _Vote(_MAX, 40, scales_with_load=False),
    "high_performance": _Vote(_TURBO, 100, scales_with_load=False),
    "balanced": _Vote(_NOMINAL_PLUS),
    "low_balanced": _Vote(_NOMINAL),
    "high_power_saver": _Vote(_SVS_PLUS),
    "power_saver": _Vote(_SVS),
    "low_power_saver": _Vote(_SVS2),
    "extreme_power_saver": _Vote(_OFF, mode=_POWER_SAVER_MODE),
}


def _configure(options: EngineOptions, voter: int) -> abi.Configs:
    configs = abi.Configs()
    vote = _VOTES.get(options.perf_profile or "")
    if vote is not None:
        # Each group starts with a flag that says it is set; sleep itself is left enabled.
        scaling = (1, vote.scales_with_load, vote.mode)
        sleep = (1, vote.sleep_latency_us, 0, 0)
        clock = (1, *[vote.voltage_corner] * 3)
        configs.add_packed(struct.pack("<17I", _DCVS, voter, *scaling, *sleep, *clock, *clock))
    if options.rpc_control_latency is not None:
        configs.add_packed(struct.pack("<2I", _RPC_LATENCY, options.rpc_control_latency))
    polling_us = options.rpc_polling_time
    if polling_us is None and vote is not None:
        polling_us = vote.polling_us
    if polling_us is not None:
        configs.add_packed(struct.pack("<2I", _RPC_POLLING, polling_us))
    return configs


def wants_vote(options: EngineOptions) -> bool:
    return bool(_configure(options, 0))


class PowerVote:
    """A vote for the HTP's power settings, which holds until it is closed."""

    def __init__(self, backend: Backend, options: EngineOptions) -> None:
        table = (backend.create("deviceGetInfrastructure").value or 0) + 8
        create, self._destroy, configure = (
            abi.wrap_function(abi.read("Q", table + 8 * slot), arguments)
            for slot, arguments in enumerate((3, 1, 2))
        )
        self._voter = c_uint32()
        if status := create(options.device_id, options.core_id, byref(self._voter)):
            raise backend.make_error("createPowerConfigId", status)
        settings = _configure(options, self._voter.value)
        if status := configure(self._voter.value, settings.array):
            self.close()
            raise backend.make_error("setPowerConfig", status)

    def close(self) -> None:
        self._destroy(self._voter.value)
