"""`qairt.LanguageModel`."""

import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from qairt._core.errors import ArgumentError, suggest
from qairt._core.paths import as_path
from qairt._core.tensors import Array, to_numpy
from qairt._language.building import build_bundle
from qairt._language.bundle import WEIGHT_BITS, Bundle
from qairt._language.checkpoint import open_checkpoint
from qairt._language.generation import Reply, Request, Runner, Stream, require_tokens
from qairt._language.judging import require_mode, verify_build
from qairt._language.sampling import Sampler, require_count
from qairt._language.speed import TokenRates, estimate_rates
from qairt._language.storage import load_bundle, save_bundle
from qairt._language.text import Prompt
from qairt._targets.interface import Target
from qairt._targets.local import LOCAL
from qairt.api._placement import find_target
from qairt.api.configs._soc import SocDetails, find_one_chip

if TYPE_CHECKING:
    from qairt.api.configs.device import Device

__all__ = ["LanguageModel", "Reply", "Stream", "TokenRates"]

_Verify = Literal["auto", "first", "always", "off"]
_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 16, 32768


class LanguageModel:
    """A language model that is compiled for one chip. Get one from `build` or `load`."""

    def __init__(self, bundle: Bundle) -> None:
        if not isinstance(bundle, Bundle):
            raise ArgumentError("Get a LanguageModel from `LanguageModel.build` or `.load`.")
        self._bundle, self._lock = bundle, threading.Lock()
        self._runners: dict[Target, Runner] = {}

    @classmethod
    def build(
        cls,
        repo_or_folder: str | os.PathLike[str],
        *,
        soc_details: str | SocDetails | None = None,
        precision: Literal["fp16", "w8a16", "w4a16"] = "fp16",
        context_length: int = 1024,
        calibration_texts: Iterable[str] | None = None,
    ) -> Self:
        """Compile a Llama, SmolLM2, Mistral, Qwen2 or Qwen3 model, and verify it on a prompt.

        Args:
            repo_or_folder: A Hugging Face repository, or a folder of its files. No code of it runs.
            soc_details: The chip; by default this machine's, or else SM8650.
            precision: Floats, or weights of 8 or 4 bits with activations of 16.
            context_length: The most tokens of a prompt and its reply together.
            calibration_texts: Typical texts to quantize on. By default the model writes its own.

        Returns:
            The model. Building it again takes it from the cache.

        Raises:
            AccuracyError: Its logits are not the float model's.
            QairtError: The architecture or a setting is not implemented, or a file is damaged.
        """
        if precision not in tuple(WEIGHT_BITS):
            raise ArgumentError(f"precision is {precision!r}. {suggest(precision, WEIGHT_BITS)}")
        require_count("context_length", context_length, _SHORTEST_CONTEXT)
        if context_length > _LONGEST_CONTEXT:
            raise ArgumentError(
                f"context_length is {context_length:,}, and the limit is {_LONGEST_CONTEXT:,}. "
                "Every token attends to all of it, so choose no more than you need."
            )
        texts = calibration_texts
        if texts is not None:
            if precision == "fp16":
                raise ArgumentError(
                    "calibration_texts have no effect in fp16. Set precision to 'w8a16' or "
                    "'w4a16', or leave them out."
                )
            texts = _list_texts("calibration_texts", texts)
        chip = LOCAL.find_default_chip() if soc_details is None else find_one_chip(soc_details)
        checkpoint = open_checkpoint(repo_or_folder, int(context_length))
        bundle = build_bundle(checkpoint, chip, precision, int(context_length), texts)
        verify_build(bundle)
        return cls(bundle)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Load a folder that `save` wrote.

        Args:
            folder: That folder, or for devices alone, `device/` in it.

        Returns:
            The model.

        Raises:
            QairtError: It is no such folder, or one of its files is missing or damaged.
        """
        return cls(load_bundle(as_path(folder, "a saved language model's folder").absolute()))

    @property
    def name(self) -> str:
        """The repository or the folder that it was built from."""
        return self._bundle.description.name

    @property
    def chipset(self) -> str:
        """The chip that it was compiled for."""
        return self._bundle.chip.name

    @property
    def precision(self) -> str:
        """`fp16`, `w8a16` or `w4a16`."""
        return self._bundle.description.precision

    @property
    def context_length(self) -> int:
        """The most tokens of a prompt and its reply together."""
        return self._bundle.description.layout.context_length

    @property
    def has_chat_template(self) -> bool:
        """Whether it takes messages."""
        return self._bundle.description.conventions.chat_template is not None

    def tokenize(self, text_or_messages: Prompt) -> list[int]:
        """Give the tokens that `generate` makes of a prompt."""
        return self._bundle.tokenizer.encode(text_or_messages, self.context_length)

    def generate(
        self,
        text_or_messages: Prompt,
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        device: "Device | None" = None,
        verify: _Verify = "auto",
    ) -> Reply:
        """Continue a text, or reply to a conversation. A start that ran before does not run again.

        Args:
            text_or_messages: A string, which is taken as it is, or a list of `{"role", "content"}`
                for the model's chat template.
            max_new_tokens: The most tokens to add.
            temperature: 0 takes the likeliest token; above that, tokens are drawn at random.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Draw only from the likeliest that together have this probability.
            seed: Makes the draws repeat.
            stop: Strings before which the text ends.
            device: Where to run; by default, here.
            verify: When to compare the logits with the float model's.

        Returns:
            The reply, with `text`, `token_ids`, `finish_reason` and `run`.

        Raises:
            AccuracyError: The logits are wrong. The error's `result` is the reply.
            QairtError: The prompt is beyond the context, or an option or the device does not fit.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        request = self._make_request(text_or_messages, max_new_tokens, sampler, stop, verify)
        pieces = Stream(self._find_runner(device).generate(request, is_streamed=False))
        for _ in pieces:
            pass
        assert pieces.reply is not None
        return pieces.reply

    def stream(
        self,
        text_or_messages: Prompt,
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        device: "Device | None" = None,
        verify: _Verify = "auto",
    ) -> Stream:
        """Generate as `generate` does, with the same arguments and errors, a piece at a time.

        Returns:
            An iterator of strings with whole characters. After the last, its `reply` is set.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        request = self._make_request(text_or_messages, max_new_tokens, sampler, stop, verify)
        return Stream(self._find_runner(device).generate(request, is_streamed=True))

    def logits(
        self,
        token_ids: Sequence[int] | Array,
        *,
        device: "Device | None" = None,
        verify: _Verify = "auto",
    ) -> Array:
        """Compute the logits after each token of a text, on the NPU.

        Args:
            token_ids: The text's tokens, as `tokenize` gives them.
            device: Where to run; by default, here.
            verify: When to compare them with the float model's.

        Returns:
            float32 of shape [len(token_ids), vocabulary].

        Raises:
            AccuracyError: The logits are wrong. The error's `result` holds them.
            QairtError: There are more tokens than the context holds, or unknown ones.
        """
        require_mode(verify)
        try:
            tokens = to_numpy(token_ids)
        except (ValueError, TypeError):
            tokens = to_numpy(0)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise ArgumentError(
                f"token_ids is {token_ids!r:.60}. Expected a flat list of integers, as `tokenize` "
                "gives."
            )
        require_tokens(tokens.tolist(), self._bundle, room=0)
        return self._find_runner(device).compute_logits(tokens.tolist(), verify)

    def estimate(self) -> TokenRates:
        """Give Qualcomm's estimate of the tokens per second, as `prompt` and `decode`.

        Raises:
            QairtError: The model was loaded, and not built.
        """
        return estimate_rates(self._bundle)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the binaries, the tokenizer and the configuration, for `load` and for Genie.

        Args:
            folder: Where to write. An earlier model there is replaced, and other files are kept.

        Returns:
            The folder. `device/` in it is the same model at half the size, for devices alone.

        Raises:
            QairtError: A file that is not a saved model's is in the way, or writing fails.
        """
        path = as_path(folder, "a folder to save to")
        if path.exists() and not path.is_dir():
            raise ArgumentError(f"Cannot save to {str(path)!r}, which is a file. Name a folder.")
        plain, shared = map(self._bundle.find_binaries, (False, True))
        save_bundle(self._bundle, path, [plain] if shared is plain else [plain, shared])
        return path

    def close(self) -> None:
        """Free what is loaded, here and on devices. The next call loads it again."""
        with self._lock:
            while self._runners:
                self._runners.popitem()[1].decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        details = f"{self.precision} for {self.chipset}, context_length={self.context_length}"
        return f"<LanguageModel {self.name!r} in {details}>"

    def _make_request(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        sampler: Sampler,
        stop: str | Iterable[str] | None,
        verify: str,
    ) -> Request:
        require_count("max_new_tokens", max_new_tokens)
        require_mode(verify)
        stops = [] if stop is None else _list_texts("stop", stop)
        require_tokens(tokens := self.tokenize(prompt), self._bundle, room=1)
        return Request(tokens, not isinstance(prompt, str), max_new_tokens, sampler, stops, verify)

    def _find_runner(self, device: "Device | None") -> Runner:
        target = find_target(device)
        with self._lock:
            if target not in self._runners or self._runners[target].decoder.is_lost:
                self._runners[target] = Runner(self._bundle, target)
            return self._runners[target]


def _list_texts(name: str, given: object) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if strays := [text for text in texts if not (isinstance(text, str) and text)]:
        raise ArgumentError(f"{name} has {strays[0]!r:.60}. Expected strings that are not empty.")
    return list(map(str, texts))
