from types import SimpleNamespace

import pytest
from helpers import tiny

from draftsmith.config.recipe import TemplateSettings
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.model_spec import ModelSpec


@pytest.fixture
def cpu_options():
    return {"device": "cpu", "dtype": "float32", "max_new_tokens": 12}


@pytest.fixture
def endless_chat(models):
    """The tiny target's chat tokenizer, without stop tokens."""
    chat = ChatTokenizer(ModelSpec(models["target"], tiny.hardware()), TemplateSettings())
    chat.stop_ids = frozenset()
    return chat


@pytest.fixture
def clock(monkeypatch):
    """All timings read `clock.now`, which only the test advances."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("draftsmith.utils.timer.time", clock)
    monkeypatch.setattr("draftsmith.eval.timing.time", clock)
    return clock
