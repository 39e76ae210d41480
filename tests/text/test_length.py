"""A prompt that cannot fit is refused before it is tokenised."""

import pydantic
import pytest

from moemesh import InputError, ToolCall
from moemesh.engine.requests.prompts import PromptEncoder
from moemesh.text.chat.templates.jinja import Template
from moemesh.text.loading import load_processor
from tests.text.conversations import around_template, call, calling, result, say, tool
from tests.text.kimi_vocabulary import write_tokenizer

CONTEXT = 1000
ASK = say("user", "Q")
SHOWS_ALL = "{{ documents }}{{ tools | tojson }}{{ messages | tojson }}"


class ClientMessage(pydantic.BaseModel):
    role: str = "user"
    content: str


# Each makes the messages, the tools and the template's options from one long text.
FORMS = {
    "content": lambda text: ([say("user", text)], None, {}),
    "parts": lambda text: ([say("user", [{"type": "text", "text": text[:500]}] * (len(text) // 500))], None, {}),
    "messages": lambda text: ([say("user", text[:20_000])] * (len(text) // 20_000), None, {}),
    "object": lambda text: ([ClientMessage(content=text)], None, {}),
    "name": lambda text: ([ASK | {"name": text}], None, {}),
    "refusal": lambda text: ([say("assistant", None, refusal=text)], None, {}),
    "reasoning": lambda text: ([say("assistant", "", reasoning=text)], None, {}),
    "call's name": lambda text: ([calling(call(text))], None, {}),
    "arguments": lambda text: (
        [calling(ToolCall(index=0, id="a", name="f", arguments=f'{{"k": "{text}"}}'))],
        None,
        {},
    ),
    "argument's key": lambda text: ([calling(call("f", "a", {text: 1}))], None, {}),
    "result": lambda text: ([calling(call("f", "a")), result("a", text)], None, {}),
    "tool": lambda text: ([ASK], [tool("f", text)], {}),
}


@pytest.fixture(scope="module", params=["template", "kimi_k3"])
def processor(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("length")
    if request.param == "template":
        around_template(folder, SHOWS_ALL)
    else:
        write_tokenizer(folder)
    return load_processor(folder)


@pytest.fixture
def prompts(processor):
    return PromptEncoder(processor, processor.backend.vocab_size, CONTEXT)


@pytest.fixture
def tokenised(processor, monkeypatch):
    """The length of each text that is tokenised."""
    lengths = []
    encode = processor.backend._encode

    def counting(text, add_special_tokens):
        lengths.append(len(text))
        return encode(text, add_special_tokens)

    monkeypatch.setattr(processor.backend, "_encode", counting)
    return lengths


@pytest.mark.parametrize("form", FORMS)
def test_huge_input_is_neither_rendered_nor_tokenised(prompts, tokenised, monkeypatch, form):
    monkeypatch.setattr(Template, "render", None)
    with pytest.raises(InputError, match=r"too long: it has over \d+ characters"):
        prompts.encode_chat(*FORMS[form]("word " * 2_000_000))
    assert not tokenised


@pytest.mark.parametrize("form", FORMS)
def test_only_the_start_of_a_long_prompt_is_tokenised(prompts, tokenised, form):
    with pytest.raises(InputError, match=f"too long: .* the context holds {CONTEXT} tokens"):
        prompts.encode_chat(*FORMS[form]("word " * 40_000))
    assert sum(tokenised) < 40_000


def test_other_ways_to_be_long(prompts, tokenised):
    cycle = []
    cycle += [cycle] * 1000
    for options in {"documents": ["a" * 2**21]}, {"numbers": [[]] * 2**20}, {"number": 1 << 2**23}, {"cycle": cycle}:
        with pytest.raises(InputError, match="too long"):
            prompts.encode_chat([ASK], None, options)
    with pytest.raises(InputError, match="it has 1001 messages"):
        prompts.encode_chat([say("user", "")] * 1001, None, {})
    with pytest.raises(InputError, match="too long"):
        prompts.encode("word " * 200_000)
    assert sum(tokenised) < 40_000


def test_a_template_that_repeats_its_input_is_stopped(tmp_path):
    tokenizer = around_template(tmp_path, "{% for m in messages %}{{ tools | tojson }}{{ m.content }}{% endfor %}")
    with pytest.raises(InputError, match=r"it has over \d+ characters"):
        tokenizer.encode_chat([ASK] * 900, [tool("f", "word " * 20_000)], CONTEXT)


def test_a_text_that_just_fits_is_taken_whole(tmp_path):
    tokenizer = around_template(tmp_path, "<|a_marker_of_many_characters|>")
    text = "<|a_marker_of_many_characters|>" * 4000
    assert len(tokenizer.encode(text, markers=True, token_limit=4000)) == 4000
    with pytest.raises(InputError, match="it has 4000 tokens"):
        tokenizer.encode(text, markers=True, token_limit=3999)


def test_reasoning_that_the_template_leaves_out_may_be_longer_than_the_context(tmp_path):
    tokenizer = around_template(tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}")
    messages = [say("assistant", "A", reasoning_content="word " * 300_000), ASK]
    assert tokenizer.decode(tokenizer.encode_chat(messages, token_limit=10)) == "AQ"
