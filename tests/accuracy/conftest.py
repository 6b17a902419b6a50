import pytest

from qairt._accuracy.verification import Verifier


@pytest.fixture(autouse=True)
def _nothing_learnt(cache_dir):
    """What one test's model learns stays in the cache."""


@pytest.fixture
def verified(monkeypatch):
    """The inputs of each result that is compared with the CPU's."""
    seen, verify = [], Verifier.verify

    def counted(verifier, inputs, *others):
        seen.append(inputs)
        return verify(verifier, inputs, *others)

    monkeypatch.setattr(Verifier, "verify", counted)
    return seen
