import pytest

from tests.support import copy_model, load_tiny


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("chat_model"), tokenizer="byte_level")


@pytest.fixture(scope="session")
def shared_engine(chat_model):
    with load_tiny(chat_model, max_batch_tokens=64) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """One engine for many tests, each of which must leave it with every page free."""
    yield shared_engine
    stats = shared_engine.stats()
    assert (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages)
