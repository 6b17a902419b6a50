"""Judges the NPU's logits by the float model's."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qairt._accuracy.tolerances import FP16, INTEGERS
from qairt._core.backends import HTP
from qairt._core.errors import AccuracyError, ArgumentError, format_count, suggest
from qairt._core.findings import Verification
from qairt._core.metrics import to_decibels
from qairt._core.progress import track
from qairt._core.tensors import Array
from qairt._language.bundle import PROBE_ROWS, Bundle
from qairt._language.decoder import Decoder
from qairt._language.reference import compute_logits, run_layers
from qairt._targets.local import LOCAL

_MODES = ("auto", "first", "always", "off")
_ROWS_AT_ONCE = 128
_PROBE = "the build's prompt"


class _Limits(NamedTuple):
    """The least SQNR of all rows together and of any one, in dB, and the remedy."""

    together: float
    alone: float
    remedy: str


_CALIBRATE = "Build it with calibration_texts that are like this prompt, or with precision="
_LIMITS = {
    "fp16": _Limits(FP16.quiet_db, FP16.failing_db, "Build it with precision='w8a16'"),
    "w8a16": _Limits(INTEGERS.quiet_db, INTEGERS.failing_db, f"{_CALIBRATE}'fp16'"),
    "w4a16": _Limits(INTEGERS.failing_db, 0, f"{_CALIBRATE}'w8a16'"),
}


def require_mode(verify: str) -> None:
    if verify not in _MODES:
        raise ArgumentError(f"verify is {verify!r}. {suggest(verify, _MODES)}")


def verify_build(bundle: Bundle) -> None:
    """Run the build's prompt here, unless these binaries have passed before."""
    binaries = bundle.find_binaries(not LOCAL.find_facts(HTP).emulated)
    if not all(each.find_verified(each.name) for each in binaries):
        verdict = Judge(bundle, Decoder(bundle, LOCAL, is_brief=True), is_hardware=False).probe()
        for binary in binaries:
            binary.note_verified(binary.name, verdict)


class Judge:
    """Decides which results of one decoder are verified, and verifies them."""

    def __init__(self, bundle: Bundle, decoder: Decoder, is_hardware: bool) -> None:
        self._bundle, self._decoder = bundle, decoder
        self._trusts_guard = is_hardware and bundle.description.precision == "fp16"
        self._has_passed = False
        self._probed: Verification | None = None

    def probe(self) -> Verification:
        """Run both kinds of graph on the build's prompt, once, against the stored logits."""
        if self._probed is None:
            tokens = self._bundle.description.probe
            first = len(tokens) - PROBE_ROWS + 1
            steps = (self._decoder.predict(tokens[: end + 1]) for end in range(first, len(tokens)))
            predictions = itertools.chain(self._decoder.predict_all(tokens[:first]), steps)
            shown = track(predictions, f"Verifying {self._bundle.description.name}", PROBE_ROWS)
            actual = np.stack([each.logits[-1] for each in shown])
            self._probed = self._compare([(self._bundle.read_probe_logits(), actual)], _PROBE, None)
        return self._probed

    def prepare(self, verify: str) -> None:
        """Without the float model, the stored logits are all that can show a faulty target."""
        if verify == "always" and self._bundle.checkpoint is None:
            raise ArgumentError(
                f"verify='always' needs the float weights, which the saved "
                f"{self._bundle.description.name!r} does not have. Use `LanguageModel.build`."
            )
        if verify != "off" and self._bundle.checkpoint is None:
            self.probe()

    def explain_skipping(self, verify: str) -> str | None:
        """Say why a result that the guard does not doubt goes unverified; None if it does not."""
        if verify == "off":
            return "verify is 'off'"
        if self._bundle.checkpoint is None:
            return f"a saved model has no float weights; it was guarded, and is right on {_PROBE}"
        if self._has_passed and verify == "first":
            return "an earlier result was verified"
        if self._has_passed and verify == "auto" and self._trusts_guard:
            return "an earlier result was verified, and the guard saw no overflow"
        return None

    def verify(
        self, tokens: Sequence[int], rows: Sequence[Array], doubt: str | None
    ) -> Verification:
        """Compare the logits after the last of these tokens, a row each, or raise."""
        if (checkpoint := self._bundle.checkpoint) is None:
            raise self._make_error(
                f"{doubt}, and a saved model has no float weights to compare with"
            )
        hidden = run_layers(checkpoint, np.array([tokens]))[0, -len(rows) :]
        blocks = (slice(i, i + _ROWS_AT_ONCE) for i in range(0, len(rows), _ROWS_AT_ONCE))
        pairs = ((compute_logits(checkpoint, hidden[b]), np.stack(rows[b])) for b in blocks)
        verdict = self._compare(pairs, format_count(len(rows), "token"), doubt)
        self._has_passed = True
        return verdict

    def _compare(
        self, pairs: Iterable[tuple[Array, Array]], subject: str, doubt: str | None
    ) -> Verification:
        # Adding one number to a row of logits changes nothing, so its mean is left out.
        powers = [(expected.var(-1), (actual - expected).var(-1)) for expected, actual in pairs]
        signal, noise = np.concatenate(powers, 1)
        together, worst = to_decibels(signal.sum(), noise.sum()), to_decibels(signal, noise).min()
        limits = _LIMITS[self._bundle.description.precision]
        found = (
            f"the logits of {subject} have an SQNR of {together:.0f} dB against the float model's"
        )
        if together >= limits.together and worst >= limits.alone:
            return Verification("passed", found)
        raise self._make_error(
            f"{found}, and {worst:.0f} dB at worst, where rounding explains no less than "
            f"{limits.together:.0f} and {limits.alone:.0f}{f'; {doubt}' if doubt else ''}"
        )

    def _make_error(self, problem: str) -> AccuracyError:
        description, device = self._bundle.description, self._decoder.record.device
        return AccuracyError(
            f"The result of {description.name!r} in {description.precision} on {device or 'HTP'} "
            f"cannot be trusted: {problem}. {_LIMITS[description.precision].remedy}."
        )
