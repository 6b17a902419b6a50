"""What a user's script does: append providers, then use ONNX Runtime as it comes."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

from qairt._core.errors import QairtError
from qairt.providers import append_execution_provider

request = json.loads(sys.argv[1])
outcome = {"refusal": None, "placement": {}, "y": None, "run_error": None}
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
for key, value in request["entries"].items():
    options.add_session_config_entry(key, value)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        for name, provider_options in request["providers"]:
            append_execution_provider(options, name, provider_options)
    except QairtError as error:
        outcome["refusal"] = f"{type(error).__name__}: {error}"
outcome["warnings"] = [str(warning.message) for warning in caught]
outcome["appended"] = options.has_providers()

if outcome["refusal"] is None:
    session = onnxruntime.InferenceSession("model.onnx", options)
    session.disable_fallback()
    outcome["providers"] = session.get_providers()
    for part in session.get_provider_graph_assignment_info():
        operators = outcome["placement"].setdefault(part.ep_name, [])
        operators += [node.op_type for node in part.get_nodes()]
    try:
        outcome["y"] = session.run(None, {"x": np.load("x.npy")})[0].tolist()
    except onnxruntime.capi.onnxruntime_pybind11_state.EPFail as error:
        outcome["run_error"] = str(error)
Path("outcome.json").write_text(json.dumps(outcome))
