"""Options, arguments and settings are declared once. These tests hold all that is derived from the declarations."""

import inspect
import re
import subprocess
import sys
import textwrap

import pytest

import moemesh
from moemesh import InputError
from moemesh.engine.arguments import LOAD_DEFAULTS, EngineArgs
from moemesh.engine.requests.options import CHAT_OPTION_NAMES, OPTION_NAMES, OPTIONS
from moemesh.serve.proto import moemesh_pb2
from moemesh.serve.rpc.option_messages import read_chat_options, write_chat_options
from moemesh.serve.settings import SETTING_DEFAULTS
from scripts import generate_options

# Each line that mypy must refuse says so, with the code of its error.
USER_PROGRAM = """
    from pathlib import Path
    from typing import Any, assert_type

    import jax.numpy as jnp
    import numpy as np
    from openai.types.chat import ChatCompletionToolParam
    from pydantic import BaseModel

    import moemesh
    from moemesh import Completion, Delta

    class City(BaseModel):
        name: str

    def use(dtype: str, n: int, tools: list[ChatCompletionToolParam], untyped: dict[str, Any]) -> None:
        messages = [{"role": "user", "content": "Hi"}]
        moemesh.load(Path("model"), dtype=jnp.float32, speculate=True, placement=Path("file"), max_context=None)
        engine = moemesh.load(dtype=dtype, storage_options={"anon": True}, **untyped)
        moemesh.Server(engine, port=0, tls_cert=Path("file"), api_key=None, drain_seconds=1)
        client = moemesh.Client()

        assert_type(engine.generate("The", temperature=1, max_tokens=None, stop="."), Completion)
        assert_type(engine.generate([5, 6], seed=np.int64(1), top_p=np.float32(0.5), logprobs=True), Completion)
        assert_type(engine.generate(["a", "b"], stop=["."], logit_bias={5: 1, "6": -1.5}), list[Completion])
        assert_type(engine.generate([[5], [6]], suppress_tokens=range(3), stop_token_ids={1}), list[Completion])
        assert_type(engine.chat(messages, json_schema=City, tools=tools, tool_choice="auto"), Completion)
        assert_type(engine.chat([messages], template_options={"enable_thinking": False}), list[Completion])
        assert_type(next(engine.stream(messages, n=2, reasoning_effort=None)), Delta)
        assert_type(moemesh.generate("The", tp=2, speculate=3, json_schema={"type": "object"}), Completion)
        assert_type(moemesh.generate("The", speculate="mtp", draft_tokens=2), Completion)
        assert_type(client.generate(["a"], timeout=1, request_id="mine"), list[Completion])
        assert_type(client.chat(messages, timeout=None, parallel_tool_calls=False), Completion)
        assert_type(next(client.stream("The", timeout=1, top_k=5)), Delta)

        # Only the values tell how these results are nested.
        assert_type(engine.generate("The", n=n), Any)
        assert_type(engine.generate(np.zeros((2, 3))), Any)
        assert_type(moemesh.generate(jnp.arange(3)), Any)
        assert_type(client.chat([messages], n=2), Any)
        assert_type(moemesh.generate(["a", [5, 6]]), Any)
        assert_type(engine.generate(["a", "b"], **untyped), Any)

        moemesh.load(max_contxt=8)  # refused: call-arg
        moemesh.load(tp="2")  # refused: arg-type
        moemesh.load(tp=None)  # refused: arg-type
        moemesh.Server(engine, prot=0)  # refused: call-arg
        moemesh.Server(engine, port="0")  # refused: arg-type
        moemesh.generate("The", devises=2)  # refused: call-overload
        engine.generate("The", temprature=1)  # refused: call-overload
        engine.generate("The", max_tokens=0.5)  # refused: call-overload
        engine.generate("The", tools=tools)  # refused: call-overload
        engine.chat(messages, reasoning_effort=3)  # refused: call-overload
        engine.stream("The", max_token=1)  # refused: call-arg
        client.generate("The", time_out=1)  # refused: call-overload
        client.chat(messages, top_p="1")  # refused: call-overload
        client.stream("The", seed="1")  # refused: arg-type
"""


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}


def test_no_generated_part_is_stale():
    for path, text in generate_options.generated_files().items():
        stored = (generate_options.ROOT / path).read_text(encoding="utf-8")
        assert stored == text, f"{path} is stale; run `python scripts/generate_options.py`"


def test_two_options_cannot_share_a_proto_number():
    with pytest.raises(ValueError, match="top_p needs a proto= number"):
        generate_options.proto_fields([OPTIONS["top_p"], OPTIONS["top_p"]])


def test_signatures_list_the_keywords():
    sampling = dict.fromkeys(OPTION_NAMES)
    chat = sampling | dict.fromkeys(CHAT_OPTION_NAMES)
    call = {"timeout": None, "request_id": ""}
    assert keywords_of(moemesh.load) == LOAD_DEFAULTS
    assert keywords_of(moemesh.generate) == LOAD_DEFAULTS | sampling
    assert keywords_of(moemesh.Server) == SETTING_DEFAULTS
    assert keywords_of(moemesh.Engine.generate) == sampling
    assert keywords_of(moemesh.Engine.chat) == keywords_of(moemesh.Engine.stream) == chat
    assert keywords_of(moemesh.Client.generate) == call | sampling
    assert keywords_of(moemesh.Client.chat) == keywords_of(moemesh.Client.stream) == call | chat


def test_none_passes_as_an_argument_only_where_it_is_the_default():
    assert EngineArgs.from_keywords("model", LOAD_DEFAULTS) == EngineArgs(model="model")
    with pytest.raises(InputError, match="tp must be an integer from 1"):
        EngineArgs.from_keywords("model", {"tp": None})


def test_every_chat_option_crosses_grpc():
    given = {
        "tools": [{"name": "look"}],
        "tool_choice": {"name": "look"},
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "template_options": {"enable_thinking": False},
        "continue_final_message": True,
        "add_generation_prompt": False,
        "truncation": "auto",
    }
    assert set(given) == set(CHAT_OPTION_NAMES)
    given["top_k"] = 5
    sent = write_chat_options(given).SerializeToString()
    assert read_chat_options(moemesh_pb2.ChatRequest.FromString(sent)) == given


@pytest.mark.slow
def test_mypy_takes_what_works_and_refuses_mistakes(tmp_path):
    pytest.importorskip("mypy", reason="mypy is not installed")
    program = textwrap.dedent(USER_PROGRAM)
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "program.py")]
    output = subprocess.run(command, cwd=generate_options.ROOT, capture_output=True, text=True).stdout

    expected = set()
    for number, line in enumerate(program.splitlines(), 1):
        _, is_refused, code = line.partition("# refused: ")
        if is_refused:
            expected.add((str(number), code))
    assert set(re.findall(r"program.py:(\d+): error: .*\[(.*)\]$", output, re.MULTILINE)) == expected, output
