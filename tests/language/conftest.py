import functools

import pytest

import qairt
from qairt._targets.worker import Worker
from tests.language.models import CONTEXT, Tiny


@pytest.fixture(scope="session")
def find_tiny(tmp_path_factory):
    return functools.cache(lambda family: Tiny(tmp_path_factory.mktemp("hub") / family, family))


@pytest.fixture(scope="session")
def tiny(find_tiny):
    return find_tiny("llama")


@pytest.fixture
def llm(tiny):
    with qairt.LanguageModel.build(tiny.folder, context_length=CONTEXT) as model:
        yield model


@pytest.fixture(scope="session")
def saved(tiny, tmp_path_factory):
    model = qairt.LanguageModel.build(tiny.folder, context_length=CONTEXT)
    return model.save(tmp_path_factory.mktemp("saved") / "llama")


@pytest.fixture
def requests(monkeypatch):
    """Each request to a worker."""
    seen, request = [], Worker.request

    def record(self, message, *arguments, **options):
        seen.append(message)
        return request(self, message, *arguments, **options)

    monkeypatch.setattr(Worker, "request", record)
    return seen
