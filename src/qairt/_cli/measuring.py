"""The run that `qairt profile` and `qairt bench` measure."""

from pathlib import Path
from typing import Any, NamedTuple

import qairt
from qairt._cli import loading
from qairt._cli.options import Conversion, Measurement
from qairt.api.configs.common import PerfProfile


class Measured(NamedTuple):
    """A run, any note on its inputs, and the power profile that was asked for."""

    result: qairt.ExecutionResult
    notes: list[str]
    perf_profile: str | None


def measure(path: Path, flags: Measurement, conversion: Conversion, **fields: Any) -> Measured:
    """Run a model with these `fields` too."""
    with loading.open_model(path, conversion) as model:
        spec, device = loading.pick_graph(model, flags.graph), loading.open_device(flags.device)
        fields |= loading.make_placement_fields(
            model, flags.backend, flags.chip, device is not None, flags.config
        )
        with loading.blame_random_inputs(flags.inputs, spec):
            result = model(
                loading.read_inputs(flags.inputs, spec),
                device=device,
                graph_names=spec.name,
                keep_num_outputs=0,
                perf_profile=flags.perf_profile,
                allow_cpu_fallback=flags.allow_cpu_fallback,
                verify=flags.verify,
                # Inferences that overlap would slow each other.
                streams=1,
                **fields,
            )
    is_fixed = all(tensor.is_fixed for tensor in spec.inputs)
    sizes = "" if is_fixed else ", with every open dimension at 1 (see --dim)"
    notes = [] if flags.inputs else [f"The inputs were random{sizes}."]
    devices = fields.get("device_custom_configs") or ()
    cores = [core for each in devices for core in getattr(each, "cores", None) or ()]
    given = [*(core.perf_profile for core in cores), flags.perf_profile]
    profiles = (PerfProfile(profile).value for profile in given if profile)
    return Measured(result, notes, next((p for p in profiles if p != "no_user_input"), None))
