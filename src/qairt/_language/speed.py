"""A language model's speed, from the compiler's estimates of its graphs."""

from typing import Any, NamedTuple

from qairt._compiler.simulation import estimate_artifact, get_free_estimate
from qairt._core.errors import ArgumentError, format_count
from qairt._language.bundle import Bundle


class TokenRates(NamedTuple):
    """Qualcomm's estimate of a model's tokens per second on the NPU. It is not measured."""

    model: str
    chipset: str
    simulated_as: str
    prompt: float
    """For a prompt of one chunk, up to its first new token."""
    decode: float
    untimed_steps: int
    """How many of the NPU's steps the timing model lacks, in all graphs together."""

    def to_dict(self) -> dict[str, Any]:
        """Give the estimate as plain values, for JSON."""
        return self._asdict()

    def __str__(self) -> str:
        lines = [
            f"{self.model} on {self.chipset}: {self.prompt:,.0f} tokens/s for the prompt and "
            f"{self.decode:,.0f} for the reply, by Qualcomm's estimate and not measured"
        ]
        if self.simulated_as != self.chipset:
            lines.append(f"Simulated as {self.simulated_as}, which has a timing model")
        if self.untimed_steps:
            steps = format_count(self.untimed_steps, "step")
            lines.append(f"Too high by {steps} that the timing model lacks")
        return "\n".join(lines)


def estimate_rates(bundle: Bundle) -> TokenRates:
    name, layout = bundle.description.name, bundle.description.layout
    if bundle.checkpoint is None:
        raise ArgumentError(
            f"The saved {name!r} has no graphs to simulate. Estimate what "
            "`LanguageModel.build` gives."
        )
    parts = [
        get_free_estimate(binary) or estimate_artifact(binary, [*binary.sources.values()])
        for binary in bundle.find_binaries(False)
    ]
    seconds = {graph: latency for part in parts for graph, latency in part.graphs.items()}
    step = sum(seconds[layout.name_graph(part, 1)] for part in layout.parts)
    # A chunk needs no logits, and the prompt's last token runs as a step.
    chunk = sum(seconds[layout.name_graph(part, layout.chunk)] for part in layout.parts[:-1])
    untimed = sum(part.untimed_steps for part in parts)
    chips = parts[0].chipset, parts[0].simulated_as
    return TokenRates(name, *chips, layout.chunk / (chunk + step), 1 / step, untimed)
