"""The names and shapes of a decoder's graphs and tensors. They are those that Genie expects."""

from typing import NamedTuple

EMBEDDINGS, MASK, LOGITS = "inputs_embeds", "attention_mask", "logits"
COS, SIN = "position_ids_cos", "position_ids_sin"
CACHE_AXES = {"key": 3, "value": 2}
"""The axis of positions. Keys are stored transposed."""

HIDDEN_SCORE = -30000.0
"""What a mask adds to a score to hide it. In integers it saturates."""
_CHUNK = 128


class Layout(NamedTuple):
    """How a model is divided into binaries, each with a graph for chunks and one for tokens."""

    context_length: int
    ends: tuple[int, ...]
    """Where the layers of each binary end. One more binary gives the logits."""

    @property
    def parts(self) -> range:
        return range(len(self.ends) + 1)

    @property
    def chunk(self) -> int:
        """How many tokens of a prompt run at once."""
        # At half the context, a cache's input and output are alike, and Genie never fills it.
        return min(_CHUNK, self.context_length // 4)

    def list_layers(self, part: int) -> range:
        return range(*(0, *self.ends, self.ends[-1])[part : part + 2])

    def name_graph(self, part: int, tokens: int) -> str:
        kind = "token" if tokens == 1 else "prompt"
        return f"{kind}_ar{tokens}_cl{self.context_length}_{part + 1}_of_{len(self.parts)}"

    def name_input(self, part: int) -> str:
        """Name the tensor that a binary takes from the one before."""
        return LOGITS if part not in self.parts else f"hidden_{part}" if part else EMBEDDINGS


def name_cache(kind: str, layer: int, side: str) -> str:
    return f"past_{kind}_{layer}_{side}"
