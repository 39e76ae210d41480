import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import moemesh
from moemesh import InputError, MoemeshError
from moemesh.engine import default_engine
from moemesh.engine.engine import core_of
from moemesh.engine.loop.model_runner import ModelRunner
from tests.support import (
    assert_decoding_equals_full_pass,
    copy_model,
    load_tiny,
    random_prompts,
    read_tensors,
    write_tensors,
)

MESSAGES = [{"role": "user", "content": "Hello"}]
WANDER = {"temperature": 2, "seed": 1, "max_tokens": 30, "ignore_eos": True}


def test_the_forms_of_a_prompt(engine):
    token_ids = engine.tokenizer.encode("The router")
    one = engine.generate("The router", **WANDER)
    assert (one.prompt_tokens, one.completion_tokens, one.finish_reason) == (len(token_ids), 30, "length")
    assert one.text == engine.tokenizer.decode(one.token_ids)
    assert engine.generate(np.array(token_ids), **WANDER) == one
    assert engine.generate(["The router", tuple(token_ids)], **WANDER) == [one, one]


def test_chat_is_generate_on_the_template(engine):
    want = engine.generate(engine.tokenizer.encode_chat(MESSAGES, enable_thinking=False), **WANDER)
    options = WANDER | {"template_options": {"enable_thinking": False}}
    assert engine.chat(MESSAGES, **options) == list(engine.stream(MESSAGES, **options))[-1].completion == want
    assert engine.chat([MESSAGES, MESSAGES], **options) == [want, want]


def test_deltas_add_up_to_each_completion(engine):
    deltas = list(engine.stream("The", n=2, logprobs=1, **WANDER))
    for index, whole in enumerate(engine.generate("The", n=2, **WANDER)):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == whole.text
        assert [token for delta in own for token in delta.token_ids] == whole.token_ids
        assert [step for delta in own for step in delta.logprobs] == own[-1].completion.logprobs
        assert [delta.finish_reason for delta in own] == [None] * 29 + ["length"]


def test_stop_strings(engine):
    text = engine.generate("The", **WANDER).text
    stop = text[10:13]
    stopped = engine.generate("The", stop=["never seen", stop], **WANDER)
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(delta.text for delta in engine.stream("The", stop=stop, **WANDER)) == stopped.text
    assert engine.generate("The", stop=text[-2:] + "!!", **WANDER).text == text


@pytest.mark.parametrize("end", [0, 2], ids=["of the config", "of the tokenizer"])
def test_end_tokens(engine, end):
    options = {"logit_bias": {end: 100}, "max_tokens": 3}
    ended = engine.generate("The", **options)
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([end], "", "stop")
    assert engine.generate("The", ignore_eos=True, **options).token_ids == [end] * 3


def test_stop_token_ids(engine):
    tokens = engine.generate("The", **WANDER).token_ids
    stopped = engine.generate("The", stop_token_ids=[tokens[9]], **WANDER)
    before = tokens[: tokens.index(tokens[9])]
    assert (stopped.token_ids, stopped.text) == ([*before, tokens[9]], engine.tokenizer.decode(before))


def test_a_completion_ends_where_the_context_does(engine):
    completion = engine.generate([3] * (engine.max_context - 2), max_tokens=99, ignore_eos=True)
    assert (completion.completion_tokens, completion.finish_reason) == (2, "length")
    assert len(engine.logits([3] * engine.max_context)) == engine.max_context


def test_preemption_changes_nothing(engine, chat_model):
    prompts = random_prompts([10, 3, 14, 7])
    options = WANDER | {"max_tokens": 60, "frequency_penalty": 1}
    limits = {"cache_tokens": 128, "max_batch_tokens": 16, "one_bucket": True}
    with load_tiny(chat_model, **limits) as cramped:
        assert cramped.generate(prompts, **options) == engine.generate(prompts, **options)
        assert cramped.stats().preemptions > 0 and cramped.stats().free_pages == 8
    with load_tiny(**limits) as cramped:  # with no tokenizer, so that it samples from all the logits
        assert_decoding_equals_full_pass(cramped, prompts, new_tokens=60)


def test_one_token_on_eight_devices_leaves_seven_with_nothing_to_send(engine, chat_model):
    with load_tiny(chat_model, devices=8) as wide:
        assert wide.generate([5], max_tokens=3) == engine.generate([5], max_tokens=3)


def test_threads_share_an_engine(engine):
    prompts = random_prompts(range(1, 40, 3))
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(lambda prompt: engine.generate(prompt, **WANDER), prompts))
    assert together == engine.generate(prompts, **WANDER)


@pytest.mark.parametrize("after_steps", [0, 1, 12], ids=["queued", "in prefill", "in decode"])
def test_ctrl_c_cancels_and_leaves_the_engine_usable(engine, monkeypatch, after_steps):
    want = engine.generate("The", **WANDER)
    launch = ModelRunner.launch
    launches = []
    was_handled = threading.Event()

    def interrupt(self, step):
        if len(launches) == after_steps:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            was_handled.wait(30)
        launches.append(step)
        return launch(self, step)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    monkeypatch.setattr(ModelRunner, "launch", interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(random_prompts([100] * 20), max_tokens=100, ignore_eos=True)
    was_handled.set()
    assert engine.stats().free_pages == engine.stats().total_pages
    assert len(launches) == after_steps + 1
    assert engine.generate("The", **WANDER) == want


def test_a_dropped_stream_is_cancelled(engine):
    stream = engine.stream("The", n=500, max_tokens=250, ignore_eos=True)
    next(stream)
    assert engine.stats().waiting
    del stream
    assert not engine.stats().waiting


def test_a_failed_step_fails_its_requests_and_no_later_ones(engine, monkeypatch):
    want = engine.generate("The", **WANDER)
    with monkeypatch.context() as patch, pytest.raises(MoemeshError, match="step failed: division by zero"):
        patch.setattr(ModelRunner, "launch", lambda *_: 1 / 0)
        engine.generate("The")
    assert engine.generate("The", **WANDER) == want


def test_nan_fails_only_the_request_that_met_it(tmp_path):
    tensors = read_tensors(copy_model(tmp_path, "qwen3_moe", rms_norm_eps=1e-60))
    tensors["model.embed_tokens.weight"][100] = 0  # which its norm divides by zero
    write_tensors(tmp_path, tensors)
    with load_tiny(tmp_path, max_batch_tokens=4, one_bucket=True) as engine:
        want = engine.generate([1, 2], max_tokens=4)
        for temperature in (0, 1):
            with pytest.raises(MoemeshError, match="NaN"):
                engine.generate([100] * 20, temperature=temperature)
        assert engine.generate([1, 2], max_tokens=4) == want


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (["fine", ""], {}, "prompt is empty"),
        ([1] * 256, {}, "too long: it has 256 tokens, and the context holds 256"),
        ("x" * 10**7, {}, "too long: it has 10000000 characters"),
        ([1, 317], {}, "token id must be an integer from 0 to 316, not 317"),
        ([-1], {}, "not -1"),
        ([1.0], {}, "not 1.0"),
        (None, {}, "a prompt is a string or a list of token ids"),
        (MESSAGES, {}, "messages go to chat"),
        ("a", {"temperature": float("nan")}, "temperature .* not nan"),
        ("a", {"temperature": -1}, "temperature .* not -1"),
        ("a", {"temperature": "1"}, "temperature .* not '1'"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"max_tokens": 10**5000}, "max_tokens"),
        ("a", {"top_p": 0}, "top_p must be a number above 0"),
        ("a", {"top_k": -2}, "top_k"),
        ("a", {"min_p": 1.5}, "min_p"),
        ("a", {"seed": -1}, "seed"),
        ("a", {"n": 10**6}, "n must be"),
        ("a", {"stop": [""]}, "a stop string"),
        ("a", {"stop_token_ids": [317]}, "stop token id"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"logit_bias": {317: 1}}, "token id in logit_bias"),
        ("a", {"logit_bias": {1: float("nan")}}, r"logit_bias\[1\]"),
        ("a", {"presence_penalty": float("inf")}, "presence_penalty"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"temprature": 1}, "unknown option 'temprature'; did you mean 'temperature'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_requests(engine, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        engine.generate(prompt, **options)
    assert engine.generate("a", max_tokens=1).token_ids


def test_a_checkpoint_with_no_tokenizer_takes_only_token_ids():
    with load_tiny() as engine:
        assert engine.tokenizer is None and engine.generate([5], max_tokens=2).text == ""
        for call in (lambda: engine.generate("a"), lambda: engine.chat(MESSAGES), lambda: engine.stream([1], stop="a")):
            with pytest.raises(InputError, match="needs a tokenizer"):
                call()


def test_a_tokenizer_wider_than_the_model(tmp_path):
    with load_tiny(
        copy_model(tmp_path, "qwen3_moe", tokenizer="byte_level"), max_batch_tokens=4, one_bucket=True
    ) as engine:
        assert max(engine.generate("A", **WANDER).token_ids) < 101
        with pytest.raises(InputError, match="token id must be an integer from 0 to 100"):
            engine.generate(" the")


@pytest.mark.parametrize("how", ["close", "drop"])
def test_an_engine_frees_its_memory_and_its_thread(how):
    gc.collect()
    arrays = len(jax.live_arrays())
    threads = set(threading.enumerate())
    engine = load_tiny()
    engine.logits([5])
    engine.generate([5], max_tokens=2)
    if how == "close":
        engine.close()
        with pytest.raises(MoemeshError, match="closed"):
            engine.generate([5])
    else:
        reference = weakref.ref(engine)
        core_reference = weakref.ref(core_of(engine))
        del engine
        assert reference() is None and core_reference() is None
    gc.collect()
    assert len(jax.live_arrays()) <= arrays
    assert "moemesh-engine" not in {thread.name for thread in set(threading.enumerate()) - threads}


def test_closing_ends_a_stream_with_an_error(chat_model):
    engine = load_tiny(chat_model, max_batch_tokens=1)
    stream = engine.stream([5], n=1000, ignore_eos=True)
    next(stream)
    engine.close()
    with pytest.raises(MoemeshError, match="closed before the request finished"):
        list(stream)


def test_generate_reuses_the_default_engine(engine, chat_model, monkeypatch):
    monkeypatch.setattr(default_engine, "_kept", [])
    arguments = {"model": chat_model, "devices": 1, "dtype": "float32", "cache_tokens": 2048, "max_batch_tokens": 1}
    for same_engine in {}, {"model": str(chat_model), "speculate": 3, "tp": 1, "progress": False}:
        assert moemesh.generate("The", **arguments | same_engine, **WANDER) == engine.generate("The", **WANDER)
    ((_, kept),) = default_engine._kept
    assert kept.stats().generated_tokens == 60
    kept._core._worker.stop_with_error("of a test")
    assert moemesh.generate("The", **arguments, max_tokens=1).token_ids
