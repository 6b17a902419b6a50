"""Generates replies and logits on one target, and has each judged."""

import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from qairt._core.errors import AccuracyError, ArgumentError
from qairt._core.findings import Verification
from qairt._core.tensors import Array
from qairt._language.bundle import Bundle
from qairt._language.decoder import Decoder
from qairt._language.judging import Judge
from qairt._language.sampling import Sampler
from qairt._language.text import TextStream
from qairt._runtime.record import Latency, RunRecord
from qairt._targets.interface import Target

FinishReason = Literal["stop", "length", "context"]


class Reply(NamedTuple):
    """What a language model has generated. `str(reply)` is its text."""

    text: str
    token_ids: list[int]
    """The new tokens, with any that stopped it."""
    finish_reason: FinishReason
    """A stop token or string, `max_new_tokens`, or the end of the context."""
    run: RunRecord
    """Its `latency` has an entry for each new token. The first includes the prompt."""
    prompt_tokens: int
    reused_tokens: int
    """How many of the prompt's tokens were in the cache already."""

    def __str__(self) -> str:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        """Give the reply as plain values, for JSON."""
        return self._asdict() | {"run": self.run.to_dict()}


class Stream(Iterator[str]):
    """The text of a reply, in pieces as they are generated."""

    reply: Reply | None = None
    """The whole reply, once the last piece has been taken."""

    def __init__(self, pieces: Generator[str, None, Reply]) -> None:
        self._pieces = pieces

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise


class Request(NamedTuple):
    """A checked prompt, and how to go on from it."""

    tokens: list[int]
    is_chat: bool
    max_new_tokens: int
    sampler: Sampler
    stops: Sequence[str]
    verify: str


def require_tokens(tokens: Sequence[int], bundle: Bundle, room: int) -> None:
    """Refuse tokens that the model does not have, or that leave less than `room` in its context."""
    name, length = bundle.description.name, bundle.description.layout.context_length
    if not tokens:
        raise ArgumentError(f"The prompt has no tokens. Give {name!r} some text to start from.")
    if len(tokens) + room > length:
        raise ArgumentError(
            f"The prompt has {len(tokens):,} tokens, but the context of {name!r} holds {length:,}"
            f"{', with the reply' if room else ''}. Shorten it, or build the model with a larger "
            "context_length."
        )
    vocabulary = bundle.description.architecture.vocabulary
    if strays := [token for token in tokens if not 0 <= token < vocabulary]:
        raise ArgumentError(
            f"The prompt has the token {strays[0]}, but those of {name!r} go from 0 to "
            f"{vocabulary - 1}. Use the model's own tokenizer."
        )


class Runner:
    """A model on one target. Threads and streams may take turns, at the cost of cached tokens."""

    def __init__(self, bundle: Bundle, target: Target) -> None:
        self._bundle, self._lock = bundle, threading.Lock()
        self.decoder = Decoder(bundle, target)
        self.judge = Judge(
            bundle, self.decoder, target.is_device or not self.decoder.record.emulated
        )

    def compute_logits(self, tokens: Sequence[int], verify: str) -> Array:
        with self._lock:
            self.judge.prepare(verify)
            predictions = list(self.decoder.predict_all(tokens))
        doubt = next((each.doubt for each in predictions if each.doubt), None)
        logits = np.concatenate([each.logits for each in predictions])
        if not self.judge.explain_skipping(verify) or (doubt and verify != "off"):
            try:
                self.judge.verify(tokens, list(logits), doubt)
            except AccuracyError as error:
                error.result = logits
                raise
        return logits

    def generate(self, request: Request, is_streamed: bool) -> Generator[str, None, Reply]:
        """Yield the pieces of a reply, and return it. A stream's first token is judged at once."""
        description, tokens = self._bundle.description, list(request.tokens)
        text = TextStream(self._bundle.tokenizer, [] if request.is_chat else tokens, request.stops)
        with self._lock:
            self.judge.prepare(request.verify)
            reused = self.decoder.count_reusable(tokens)
        skipping = self.judge.explain_skipping(request.verify)
        verdict = Verification("skipped", skipping or "")
        latency = Latency()
        pieces: list[str] = []
        rows: list[Array] = []
        reason: FinishReason | None = None

        def make_reply(verified: Verification) -> Reply:
            run = self.decoder.record._replace(verified=verified, latency=latency)
            count = len(request.tokens)
            return Reply("".join(pieces), tokens[count:], reason or "length", run, count, reused)

        while reason is None:
            with self._lock:
                logits, seconds, doubt = self.decoder.predict(tokens)
            latency.add(seconds)
            tokens.append(token := request.sampler.choose(logits[0]))
            is_last = token in description.conventions.stop_tokens
            piece = "" if is_last else text.add(token)
            if is_last or text.is_stopped:
                reason = "stop"
            elif len(tokens) == description.layout.context_length:
                reason = "context"
            elif latency.count == request.max_new_tokens:
                reason = "length"
            pieces.append(piece + text.finish() if reason else piece)

            if skipping:
                rows.clear()
            rows.append(logits[0])
            is_due = not skipping and (reason or (is_streamed and latency.count == 1))
            if is_due or (doubt and request.verify != "off"):
                try:
                    passed = self.judge.verify(tokens[:-1], rows, doubt)
                except AccuracyError as error:
                    error.result = make_reply(Verification("failed", str(error)))
                    raise
                verdict = verdict if skipping else passed
            if pieces[-1]:
                yield pieces[-1]
        return make_reply(verdict)
