import pytest

from jaxir.evaluate.batch.answers import Answerer
from tests.support.jobs import Job


@pytest.fixture
def job(tmp_path, tiny):
    return Job(tmp_path, tiny)


@pytest.fixture
def ran(monkeypatch):
    """The numbers of the rows that were admitted."""
    numbers, admit = [], Answerer._admit
    monkeypatch.setattr(Answerer, "_admit", lambda *args: numbers.append(args[2].number) or admit(*args))
    return numbers
