"""Hints that change nothing on the emulator still reach QNN's C API."""

import ctypes
import json
import shutil
import struct
import subprocess

import pytest

import qairt
from qairt._core.errors import WorkerLostError
from qairt._protocol import frames
from qairt._protocol.messages import Done, Failure, Identify
from qairt._targets.worker import Worker
from qairt._worker.qnn import abi
from tests.support.channels import ScriptedChannel
from tests.support.graphs import parse
from tests.support.processes import run_python
from tests.support.rigs import require_rig

# Wraps the functions of the real backend's tables, and notes the configs that they are given.
RECORDER = """
    import ctypes, json, struct, sys
    from qairt._worker.qnn import abi, backend
    calls, wrap_function, try_call = [], abi.wrap_function, backend.Backend.try_call

    def configs(array, size):
        found = []
        while array and (address := abi.read("Q", array + 8 * len(found))):
            found.append(struct.unpack(f"<{size // 4}I", ctypes.string_at(address, size)))
        return found

    def noting_power(address, arguments):
        function = wrap_function(address, arguments)
        if sys._getframe(1).f_globals["__name__"].endswith("power") and arguments == 2:
            def set_power_config(voter, array):
                calls.append(("power", configs(array, 68)))
                return function(voter, array)
            return set_power_config
        return function

    def noting(self, name, *arguments):
        if name == "contextCreateFromBinary":
            calls.append(("context", [(c[0], c[2]) for c in configs(arguments[2], 16)]))
        return try_call(self, name, *arguments)

    abi.wrap_function, backend.Backend.try_call = noting_power, noting
    seen = []
    for fields in json.loads(sys.argv[2]):
        with qairt.load(sys.argv[1]) as model:
            model(np.ones((1, 3, 8, 8)), **fields)
        seen.append({"power": None} | dict(reversed(calls)))
        calls.clear()
    print(json.dumps(seen))
"""


def recorded(compiled, tmp_path, *calls):
    done = run_python(RECORDER, compiled.save(tmp_path), json.dumps(calls), QAIRT_IN_PROCESS=1)
    return json.loads(done.stdout)


def test_structs_have_the_librarys_sizes():
    assert [ctypes.sizeof(s) for s in (abi.Tensor, abi.OpConfig, abi.GraphInfo)] == [144, 80, 88]
    offsets = [getattr(abi.Tensor, name).offset for name in ("scale", "rank", "data", "size")]
    assert offsets == [48, 80, 104, 112]


def test_each_perf_profile_casts_its_vote(compiled, tmp_path):
    core = {"perf_profile": "balanced", "rpc_control_latency": 100, "rpc_polling_time": 9999}
    names = ["burst", "power_saver", "extreme_power_saver", "system_settings", "default"]
    custom = {"perf_profile": "custom", "device_custom_configs": [{"cores": [core]}]}
    *seen, last = recorded(compiled, tmp_path, *({"perf_profile": name} for name in names), custom)

    def summary(vote):
        scaling, mode, sleep_latency, bus_corner, core_corner = (vote[i] for i in (3, 4, 6, 11, 15))
        assert bus_corner == core_corner
        return scaling, mode, sleep_latency, core_corner

    votes = [call["power"] and summary(call["power"][0]) for call in seen]
    assert votes == [(0, 16, 40, 160), (1, 16, 1000, 64), (1, 4, 1000, 16), None, None]
    assert [[config[:2] for config in call["power"][1:]] for call in seen[:2]] == [[[3, 9999]], []]
    assert summary(last["power"][0]) == (1, 16, 1000, 112)
    assert [config[:2] for config in last["power"][1:]] == [[2, 100], [3, 9999]]


def test_only_context_hints_that_differ_from_the_default_are_sent(compiled, tmp_path):
    hints = {
        "context_priority": "normal_high",
        "memory_limit_hint": 64,
        "is_persistent_binary": True,
    }
    configs = ({}, hints, {"enable_graphs": ["conv"]})
    default, hinted, enabled = recorded(
        compiled, tmp_path, *({"context_execute_custom_config": config} for config in configs)
    )
    assert default["context"] == []
    assert hinted["context"] == [[1, 150], [6, 64], [7, 1]]
    assert [option for option, _ in enabled["context"]] == [5]


DRIVER = """
#include <stdlib.h>
void *rpcmem_alloc(int heap, unsigned flags, int size) { return malloc(size); }
int rpcmem_to_fd(void *buffer) { return 42; }
void rpcmem_free(void *buffer) { free(buffer); }
"""


def test_shared_buffers_are_registered_where_there_is_a_driver(compiled, tmp_path):
    require_rig(shutil.which("cc"), "a C compiler")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcdsprpc.so"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    script = """
        import sys
        from qairt._worker.qnn.backend import Backend
        try_call = Backend.try_call
        def noting(self, name, *arguments):
            if name == "memRegister":
                print(arguments[1].hex())
            return try_call(self, name, *arguments)
        Backend.try_call = noting
        model, x = qairt.load(sys.argv[1]), np.ones((1, 3, 8, 8))
        result = model(x, memory_custom_config={"mem_type": "shared_buffer"})
        assert np.array_equal(result["y"], model(x)["y"])
    """
    done = run_python(script, compiled.save(tmp_path), QAIRT_IN_PROCESS=1, LD_LIBRARY_PATH=tmp_path)
    rank, _, _, data_type, memory_type, fd = struct.unpack_from(
        "<QQQIIi", bytes.fromhex(done.stdout.split()[0])
    )
    assert (rank, data_type, memory_type, fd) == (4, 0x232, 1, 42)


@pytest.mark.parametrize("call", ["qairt.load(sys.argv[1]).initialize()", "check_starts(QNN, {})"])
def test_the_npus_loader_is_told_where_the_skeletons_are(compiled, tmp_path, call):
    script = f"""
        import os, sys, onnxruntime_qnn
        from qairt._worker.ort_providers import QNN, check_starts
        {call}
        paths = [os.environ[name].split(";") for name in ("ADSP_LIBRARY_PATH", "DSP_LIBRARY_PATH")]
        assert paths == [[onnxruntime_qnn.LIB_DIR_FULL_PATH, mine] for mine in "ab"], paths
    """
    options = {"QAIRT_IN_PROCESS": 1, "ADSP_LIBRARY_PATH": "a", "DSP_LIBRARY_PATH": "b"}
    run_python(script, compiled.save(tmp_path), **options)


def test_what_the_emulator_refuses_is_asked_in_the_right_way(compiled, tmp_path):
    """Models share a spill-fill buffer, and LPAI finalizes a loaded graph."""
    script = """
        import sys
        from qairt._worker.qnn import abi, backend
        try_call, contexts, groups = backend.Backend.try_call, [], []
        def accept_groups(self, name, *arguments):
            if name != "contextCreateFromBinary":
                return try_call(self, name, *arguments)
            custom = abi.read("Q", abi.read("Q", arguments[2]) + 8)
            groups.append([abi.read("Q", custom + offset) for offset in (0, 8, 16)])
            status = try_call(self, name, *arguments[:2], None, *arguments[3:])
            contexts.append(arguments[5]._obj.value)
            return status
        backend.Backend.try_call = accept_groups
        first, second, third = (qairt.load(sys.argv[1]) for _ in range(3))
        first.initialize(shared_spill_fill_mb=3)
        second.initialize(shared_spill_fill_mb=3)
        first.destroy()
        third.initialize(shared_spill_fill_mb=3)
        assert groups == [[2, leader, 3 << 20] for leader in (0, contexts[0], 0)], groups

        backend.Backend.try_call = try_call
        for loaded in backend._backends.values():
            loaded.finalizes_loaded_graphs = True
        try:
            first.initialize()
        except qairt.QairtError as error:
            print(error)
    """
    done = run_python(script, compiled.save(tmp_path), QAIRT_IN_PROCESS=1)
    assert "graphFinalize of graph 'conv' failed with QNN error 1000" in done.stdout


def test_a_spill_fill_buffer_that_is_too_small_is_refused_with_the_need():
    body = "a = Tanh(x)  t = Transpose<perm=[0,1,3,2]>(a)  y = Add(a, t)"
    large = parse(f"g (float[1,32,512,512] x) => (float[1,32,512,512] y) {{ {body} }}")
    with pytest.raises(qairt.QairtError, match=r"shared_spill_fill_mb is 1, but .* needs \d\d"):
        qairt.compile(qairt.convert(large)).initialize(shared_spill_fill_mb=1)


@pytest.mark.parametrize(
    "failure", [Failure("x", 1007), Failure("x", 1011), Failure("SSR detected")]
)
def test_a_restart_of_the_npu_ends_the_worker_so_that_models_load_again(failure):
    worker = Worker(lambda: ScriptedChannel(b"".join(frames.encode(failure))))
    worker.loaded.add(1)
    with pytest.raises(WorkerLostError, match="subsystem has restarted.*loads the model again"):
        worker.request(Identify(), Done, "run")
    assert worker.loaded == set()
