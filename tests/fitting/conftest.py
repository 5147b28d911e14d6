import pytest

from bayesconv.fitting import chains, trainer


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(trainer, "_MOST_STEPS", 300)
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 0)
    monkeypatch.setattr(chains, "_MOST_STEPS", 600)
    monkeypatch.setattr(chains.Chains, "least_steps", 600)
