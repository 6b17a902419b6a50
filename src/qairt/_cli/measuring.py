"""The run that `qairt profile` and `qairt bench` measure."""

from pathlib import Path
from typing import Any

import qairt
from qairt._cli import loading
from qairt._cli.options import Conversion, Measurement


def measure(
    path: Path, flags: Measurement, conversion: Conversion, **fields: Any
) -> tuple[qairt.ExecutionResult, list[str]]:
    """Run a model with these `fields` too. Give the result, and any note on its inputs."""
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
    return result, [] if flags.inputs else [f"The inputs were random{sizes}."]
