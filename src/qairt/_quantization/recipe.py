"""What a quantization is asked to do. Importing this loads no ONNX library."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Method: TypeAlias = Literal["min-max", "percentile", "entropy", "mse"]
ALGORITHMS = ("equalize", "smooth", "widen", "clip", "headroom", "gptq")
"""In the order in which they apply."""


@dataclass(frozen=True)
class Recipe:
    """The widths and the methods that a quantization uses."""

    activation_bits: int = 8
    weight_bits: int = 8
    bias_bits: int = 32
    method: Method = "min-max"
    percentile: float = 99.99
    per_channel: bool = True
    block_size: int | None = None
    target_sqnr_db: float | None = None
    state: dict[str, str] = field(default_factory=dict)
    """The outputs that feed inputs of the next sample."""
    algorithms: tuple[str, ...] | None = None
    """None is those that help."""
    is_method_given: bool = False

    @property
    def precision(self) -> str:
        return f"w{self.weight_bits}a{self.activation_bits}"
