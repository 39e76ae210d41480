"""Each tool format, with its markers as special tokens, as ordinary added tokens, and spelt in several tokens."""

import itertools
import json

import jsonschema
import numpy as np
import pytest

from moemesh.text.answer import Answer
from moemesh.text.grammar import Constraint
from moemesh.text.loading import load_tokenizer
from moemesh.text.reply import Reply, join
from moemesh.text.scanner import Scanner
from moemesh.text.stream import TextStream
from moemesh.text.structural_tags import tags_to_lark
from moemesh.text.tools import FORMATS, detect_format
from moemesh.text.tools.base import read_tools
from tests.schemas import bounded_schema, tool
from tests.text.kimi_vocabulary import SMALL, write_tokenizer

NOTE = {"properties": {"text": {"type": "string"}, "n": {"type": "integer"}}, "required": ["text"]}
TOOLS = read_tools([tool("note", NOTE), tool("now", None)])
CALLS = [("note", {"text": "VALUE", "n": 12}), ("now", {})]
ARGUMENTS = '{"text": "VALUE", "n": 12}'
LIST = f'[{{"name": "note", "arguments": {ARGUMENTS}}}, {{"name": "now", "arguments": {{}}}}]'
# `CALLS`, as each model's published chat template writes them.
REPLIES = {
    "qwen": f'<tool_call>\n{{"name": "note", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "qwen_coder": "<tool_call>\n<function=note>\n<parameter=text>\nVALUE\n</parameter>\n<parameter=n>\n12\n</parameter>"
    "\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm": "<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>VALUE</arg_value>\n<arg_key>n</arg_key>\n"
    "<arg_value>12</arg_value>\n</tool_call><tool_call>now</tool_call>",
    "granite": f"<|tool_call|>{LIST}",
    "mistral": f"[TOOL_CALLS] {LIST}",
    "llama": f'{{"name": "note", "parameters": {ARGUMENTS}}};{{"name": "now", "parameters": {{}}}}',
    "pythonic": '[note(text="VALUE", n=12), now()]',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.note:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "deepseek": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>note\n```json\n{ARGUMENTS}\n```"
    "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "kimi_k3": '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="note" index="1"<|sep|>'
    '<|open|>argument key="text" type="string"<|sep|>VALUE<|close|>argument<|sep|>'
    '<|open|>argument key="n" type="number"<|sep|>12<|close|>argument<|sep|><|close|>call<|sep|>'
    '<|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
}
WHOLE_ANSWER = ("llama", "pythonic")  # no text can precede their calls


@pytest.fixture(scope="module", params=FORMATS)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=["special", "ordinary", "spelt"])
def marking(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(name, marking, tmp_path_factory):
    added = dict(enumerate(["[EOS]", *(() if marking == "spelt" else FORMATS[name].all_markers())]))
    special = added if marking == "special" else [0]
    return load_tokenizer(write_tokenizer(tmp_path_factory.mktemp(name), added, special=special), name)


def pieces_of(tokenizer, token_ids, tools=TOOLS, thinks=False):
    kind = FORMATS[tokenizer.tool_format](tools, thinks=thinks)
    stream = TextStream(tokenizer, (), kind.parse, kind.all_markers())
    return [*map(stream.add, token_ids), stream.finish()]


def calls_of(piece):
    return [(call.name, json.loads(call.arguments)) for call in piece.tool_calls]


def constrain(tokenizer, tools, thinks=False, **answer):
    kind, ends = FORMATS[tokenizer.tool_format](tools, thinks=thinks), tokenizer.eos_token_ids
    grammar = Answer(**answer).write_grammar(tokenizer, kind, ends, tokenizer.vocab_size)
    return Constraint(tokenizer, grammar, tokenizer.vocab_size, ends)


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(~constraint.banned.view(np.uint8), bitorder="little"))


def wander(tokenizer, constraint, seed):
    """Random tokens that a grammar allows, with markers likelier, until it ends."""
    random, tokens = np.random.default_rng(seed), []
    while len(tokens) < 5000:
        options = allowed(constraint)
        odds = np.where((options >= len(SMALL)) & (options < len(SMALL) + 12), 20, 1)
        token = int(random.choice(options, p=odds / odds.sum()))
        if token in tokenizer.eos_token_ids or tokens.append(token) or constraint.accept(token):
            return tokens
        constraint.update()
    raise AssertionError(f"no end to {tokenizer.decode(tokens)[:500]!r}")


def test_the_format_is_told_from_a_template(name):
    signs = {"llama": "<|start_header_id|>", "pythonic": "[func_name1(params_name1=params_value1)]"}
    assert detect_format(signs.get(name, REPLIES[name]), []) == name


def test_a_reply_reads_the_same_wherever_it_is_cut(name, tokenizer):
    thought = "Hmm.<|close|>think<|sep|><|open|>response<|sep|>" if name == "kimi_k3" else "Hmm.\n</think>\n\n"
    lead = "" if name in WHOLE_ANSWER else "Let me see, 你."
    tokens = tokenizer.encode(thought + lead + REPLIES[name], markers=True)
    whole = join(pieces_of(tokenizer, tokens, thinks=True))
    assert (whole.reasoning, whole.text, calls_of(whole)) == ("Hmm.", lead, CALLS)

    kind, markers = FORMATS[name](TOOLS, thinks=True), tokenizer._tokens_among(FORMATS[name].all_markers())
    text, random = Scanner(markers)._as_read(thought + lead + REPLIES[name]), np.random.default_rng(0)
    for cuts in [*([cut] for cut in range(len(text))), *np.sort(random.integers(len(text), size=(20, 30))).tolist()]:
        scanner, reply = Scanner(markers), Reply()
        parsing = kind.parse(scanner, reply)
        for start, stop in itertools.pairwise([0, *cuts, len(text)]):
            scanner.pending += text[start:stop]
            next(parsing)
        cut = join(reply.pieces)
        assert cut[:2] == whole[:2] and calls_of(cut) == CALLS


def test_a_reply_that_is_cut_short_gives_a_start_of_its_arguments(name, tokenizer):
    tokens = tokenizer.encode(REPLIES[name], markers=True)
    whole = join(pieces_of(tokenizer, tokens)).tool_calls[0].arguments
    for cut in range(len(tokens)):
        calls = join(pieces_of(tokenizer, tokens[:cut])).tool_calls
        assert not calls or whole.startswith(calls[0].arguments.partition("VALUE")[0])


def test_a_long_argument_arrives_as_it_is_written(name, tokenizer):
    value = "think " * 11_000
    pieces = pieces_of(tokenizer, tokenizer.encode(REPLIES[name].replace("VALUE", value), markers=True))
    assert calls_of(join(pieces))[0] == ("note", {"text": value, "n": 12})
    assert max(len(call.arguments) for piece in pieces for call in piece.tool_calls) < 30


def test_a_marker_that_is_spelt_in_a_string_stays_text(name, marking, tokenizer):
    if marking == "spelt" and name in ("glm", "kimi_k3"):
        pytest.skip("only a token can end these formats' unquoted strings beyond doubt")
    value, (before, after) = "".join(FORMATS[name].all_markers()), REPLIES[name].split("VALUE")
    tokens = tokenizer.encode(before, markers=True) + tokenizer.encode(value) + tokenizer.encode(after, markers=True)
    assert calls_of(join(pieces_of(tokenizer, tokens))) == [("note", {"text": value, "n": 12}), CALLS[1]]


@pytest.mark.parametrize("text", ["a < b\n", " [1, 2]", '{"city": 1}', "<tool", "<thin", ""])
def test_plain_text_is_left_whole(tokenizer, text):
    assert join(pieces_of(tokenizer, tokenizer.encode(text))) == (text, "", ())


def test_the_grammar_accepts_what_the_model_writes(name, tokenizer):
    constraint = constrain(tokenizer, TOOLS, must_call=True)
    for token in tokenizer.encode(REPLIES[name], markers=True):
        assert token in allowed(constraint) or constraint._matcher.validate_tokens([token])
        if constraint.accept(token):
            return
        constraint.update()
    assert tokenizer.eos_token_ids[0] in allowed(constraint)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_grammar_allows_is_a_valid_call(marking, tokenizer, seed):
    tools, thinks = (
        read_tools([tool(f"f{n}", bounded_schema(2 * seed + n)) for n in (0, 1)]),
        seed % 2 and marking != "spelt",
    )
    tokens = wander(tokenizer, constrain(tokenizer, tools, thinks, must_call=True, many_calls=seed % 3 == 0), seed)
    reply = join(pieces_of(tokenizer, tokens, tools, thinks))
    assert not reply.text and (len(reply.tool_calls) == 1 or (seed % 3 == 0 and reply.tool_calls))
    for name, arguments in calls_of(reply):
        jsonschema.validate(arguments, tools[name])


def test_a_gateways_structural_tag(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, {0: "[EOS]", 1: "<tool_call>", 2: "</tool_call>"}), "qwen")
    content = {"type": "json_schema", "json_schema": bounded_schema(1)}
    tag = {"begin": '<tool_call>{"name": "note", "arguments": ', "content": content, "end": "}</tool_call>"}
    grammar = tags_to_lark({"format": {"type": "triggered_tags", "tags": [tag], "at_least_one": True}}, tokenizer)
    calls = calls_of(join(pieces_of(tokenizer, wander(tokenizer, constrain(tokenizer, {}, grammar=grammar), 0))))
    jsonschema.validate(calls[0][1], bounded_schema(1))
