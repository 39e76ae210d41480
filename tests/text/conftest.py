import pytest

from moemesh.text.loading import load_tokenizer
from tests.support import FIXTURES


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece_like"])
def folder(request):
    return FIXTURES / "tokenizers" / request.param


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder)
