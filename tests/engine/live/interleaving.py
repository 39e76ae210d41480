"""Random changes under random requests. Each reply must be that of a fresh engine in the state that it ran in."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from tests.support import (
    ADAPTERS,
    MODELS,
    TOLERANCE,
    copy_model,
    load_tiny,
    no_compilations,
    other_weights,
    random_placement,
    read_tensors,
    write_tensors,
)

TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"n": {"enum": [1, 22]}}, "required": ["n"]}}
# Each is a prompt and its options.
PLAIN_REQUESTS = [([3], {}), ([*range(20)], {}), ([*range(19), 7], {})]
AGENT_REQUESTS = [
    ([*range(50)], {"temperature": 1, "seed": 1, "repetition_penalty": 1.2}),
    ([*range(40), 7], {"regex": "[a-c]{2}x[0-9]{30}", "ignore_eos": False}),
    ([{"role": "user", "content": "Hi"}], {"tools": [TOOL], "tool_choice": "required", "ignore_eos": False}),
]
# Batches differ in a last bit, which can round an entry of an FP8 cache the other way, by an eighth of its size.
FP8_TOLERANCE = 0.02
SOURCES = [None, "fused", "down_only"]
OPTIONS = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0}
TENSORS = [first := read_tensors(MODELS / "granitemoe"), other_weights(first, 0)]


def summary(completion):
    return [number for step in completion.logprobs for number in (step.token_id, step.logprob)]


def fresh_replies(folder, requests=PLAIN_REQUESTS, **arguments):
    """[weights][adapter][request]. It also writes the two checkpoints."""
    replies = []
    # The plain requests run on engines with no tokenizer, which sample from 317 ids and not from its 299.
    tokenizer = None if requests is PLAIN_REQUESTS else "byte_level"
    for number, tensors in enumerate(TENSORS):
        own = copy_model(Path(folder, str(number)), tokenizer=tokenizer, max_position_embeddings=512)
        write_tensors(own, tensors)
        replies.append([])
        for source in SOURCES:
            with load_tiny(own, lora_rank=3, max_batch_tokens=1, prefix_cache=False, **arguments) as fresh:
                if source:
                    fresh.load_adapter(source, ADAPTERS / source)
                streams = [fresh.stream(prompt, adapter=source, **OPTIONS | options) for prompt, options in requests]
                replies[-1].append([summary(list(stream)[-1].completion) for stream in streams])
    return replies


def harmless_options(choose, replies):
    """Options that change how a request is run, but not its reply."""
    drawn = {token for by_adapter in replies for by_prompt in by_adapter for reply in by_prompt for token in reply[::2]}
    return {
        "priority": choose.choice([-30, 0, 0, 1, 40]),
        "cache_salt": choose.choice([None, None, "a", "b"]),
        "allowed_token_ids": choose.choice([None, None, drawn]),
        "min_tokens": choose.choice([0, 0, 3]),
    }


def harmless_agent_options(choose, replies):
    """The same for requests that sample or have a grammar. Each salt needs room of its own in the cache."""
    return {
        "priority": choose.choice([-30, 0, 0, 1, 40]),
        "cache_salt": choose.choice([None, "a"]),
        "speculate": choose.choice([0, 1, True, True]),
    }


def interleave(engine, folder, replies, seed, actions, requests=PLAIN_REQUESTS, tolerance=TOLERANCE):
    choose = random.Random(seed)
    is_plain = requests is PLAIN_REQUESTS
    weights_of = {engine.stats().weight_version: 0}
    adapters = {None: 0}
    streams = []
    moves = []

    def generate():
        prompt = choose.randrange(len(requests))
        name = choose.choice(list(adapters))
        tokens, own_options = requests[prompt]
        options = OPTIONS | own_options | (harmless_options if is_plain else harmless_agent_options)(choose, replies)
        if is_plain and choose.random() < 0.3:
            options["truncate_prompt_tokens"] = len(tokens)
            tokens = [9, 9, *tokens]
        next(stream := engine.stream(tokens, adapter=name, **options))
        streams.append((stream, adapters[name], prompt))

    def cancel():
        if streams:
            streams.pop(choose.randrange(len(streams)))[0].close()

    def rebalance():
        moves.append(
            pool.submit(engine.rebalance, choose.choice([None, random_placement(engine, choose.randrange(99))]))
        )

    def update():
        number = choose.randrange(2)
        source = choose.choice([Path(folder, str(number)), TENSORS[number], on_device[number]])
        weights_of[engine.update_weights(source)] = number

    def change_adapter():
        name = choose.choice("ab")
        source = choose.randrange(len(SOURCES))
        if source:
            engine.load_adapter(name, ADAPTERS / SOURCES[source])
            adapters[name] = source
        elif adapters.pop(name, None):
            engine.unload_adapter(name)

    on_device = jax.device_put(TENSORS, jax.local_devices()[0])
    with no_compilations(), ThreadPoolExecutor(1) as pool:
        shares = [6 if is_plain else 24, 1, 2, 1, 2]  # a prefix needs time to leave for the host and to come back
        for action in choose.choices([generate, cancel, rebalance, update, change_adapter], shares, k=actions):
            action()
        for stream, adapter, prompt in streams:
            completion = list(stream)[-1].completion
            reply = replies[weights_of[completion.weight_version]][adapter][prompt]
            np.testing.assert_allclose(summary(completion), reply, atol=tolerance, rtol=0, equal_nan=False)
    assert len(weights_of) > 2 and sum(move.result().moved_slots for move in moves)
    assert len({(adapter, prompt) for _, adapter, prompt in streams}) > 4
