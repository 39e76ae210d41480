"""Trains a small draft head on a model's own prose, for `load(model, speculate="mtp", draft_model=FOLDER)`.

The model writes essays, and the head learns to guess its next hidden state, and so its next distribution.
It prints how often the two agree on the most likely token, in essays on topics that the head has not seen.
"""

import argparse
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import moemesh
from moemesh.defaults import DEFAULT_MODEL

FORMS = (
    "Write an essay on {}.",
    "Explain {} to a curious reader.",
    "Write an article about the origins of {}.",
    "Discuss how {} changed society.",
)
TOPICS = """astronomy, railways, medicine, printing, agriculture, jazz, democracy, glass, navigation, photography,
mathematics, universities, clocks, trade, the theatre, electricity, libraries, money, aviation, cooking, chess,
sculpture, vaccines, maps, textiles, computers, law, mining, the cinema, philosophy, gardens, writing, steam engines,
sport, cities, painting, tea, shipbuilding, the telephone, chemistry"""
PROMPTS = [form.format(topic.strip()) for topic, form in itertools.product(TOPICS.split(","), FORMS)]
HELD_OUT = 8  # the last essays
CONTEXT = 16  # tokens of a prompt's end that the head reads. A chat's preamble would teach it nothing
BATCH = 2  # essays
LEARNING_RATE = 5e-4
RIDGE = 0.05  # of the first, linear guess
DROPOUT = 0.1  # of the model's states, since the text is scarce

type Params = dict[str, Array]


class Essays(NamedTuple):
    ids: np.ndarray  # int32 [essays, tokens]
    states: np.ndarray  # float32 [essays, tokens, hidden]: the model's last hidden state at each token
    is_reply: np.ndarray  # bool [essays, tokens]: whether the model wrote the token


def read_essays(model: moemesh.Model, prompts: list[list[int]], replies: list[list[int]]) -> Essays:
    """Runs the model over its own replies, and keeps them and the ends of their prompts."""
    last_states = jax.jit(lambda model, ids: model(ids, trace=True).hidden_states[-1])
    kept = CONTEXT + max(map(len, replies))
    width = max(map(len, prompts)) + kept - CONTEXT
    ids = np.zeros((len(prompts), kept), np.int32)
    essays = Essays(ids, np.zeros((*ids.shape, model.hidden_size), np.float32), np.zeros(ids.shape, bool))
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        tokens = np.pad(prompt + reply, (0, width - len(prompt) - len(reply)))
        start = max(len(prompt) - CONTEXT, 0)
        length = len(prompt) + len(reply) - start
        essays.ids[row, :length] = tokens[start : start + length]
        essays.states[row, :length] = np.asarray(last_states(model, tokens[None]))[0, start : start + length]
        essays.is_reply[row, length - len(reply) : length] = True
    return essays


def linear_start(head: moemesh.TrainableHead, essays: Essays, embedded: np.ndarray) -> Params:
    """Starts from the best linear guess, by ridge regression, with a layer that adds nothing to it yet."""
    params = head.init()
    is_reply = essays.is_reply[:, 1:]
    halves = embedded[:, 1:][is_reply], essays.states[:, :-1][is_reply]
    inputs = np.hstack([x / np.sqrt(np.mean(x**2, axis=1, keepdims=True)) for x in halves])  # [tokens, 2 * hidden]
    products = inputs.T @ inputs + RIDGE * len(inputs) * np.eye(inputs.shape[1])
    projection = np.linalg.solve(products, inputs.T @ essays.states[:, 1:][is_reply]).T  # [hidden, 2 * hidden]
    params["mtp.eh_proj.weight"] = jnp.float32(projection) / params["mtp.norm.weight"][:, None]
    return {name: 0 * x if "o_proj" in name or "down_proj" in name else x for name, x in params.items()}


def train(head: moemesh.TrainableHead, essays: Essays, steps: int) -> Params:
    """Distils over only the tokens that occur in the essays. Matching the states themselves keeps the others down."""
    vocabulary, indices = np.unique(essays.ids, return_inverse=True)
    embeddings, output = head.vocabulary(vocabulary)
    variance = essays.states[essays.is_reply].var(0).mean()
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, steps // 20, steps)
    optimiser = optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask=lambda tree: jax.tree.map(is_matrix, tree))

    def loss(params: Params, key: Array, states: Array, embedded: Array, is_reply: Array, output: Array) -> Array:
        is_kept = jax.random.bernoulli(key, 1 - DROPOUT, states[:, :-1].shape)
        guessed = head(params, states[:, :-1] * is_kept, embedded[:, 1:])  # [batch, tokens - 1, hidden]
        wanted = states[:, 1:]
        errors = optax.softmax_cross_entropy(guessed @ output.T, jax.nn.softmax(wanted @ output.T))
        errors += jnp.mean((guessed - wanted) ** 2, axis=-1) / variance
        return jnp.mean(errors, where=is_reply[:, 1:])

    @jax.jit
    def step(params: Params, state: optax.OptState, *batch: Array) -> tuple[Params, optax.OptState]:
        updates, state = optimiser.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    params = linear_start(head, essays, embeddings[indices])
    state = optimiser.init(params)
    output = jnp.asarray(output)
    random = np.random.default_rng(0)
    order = np.concatenate([random.permutation(len(indices)) for _ in range(steps * BATCH // len(indices) + 1)])
    for number, rows in enumerate(order[: steps * BATCH].reshape(steps, BATCH)):
        batch = essays.states[rows], embeddings[indices[rows]], essays.is_reply[rows]
        params, state = jax.block_until_ready(step(params, state, jax.random.key(number), *batch, output))
    return params


def is_matrix(array: Array) -> bool:
    return array.ndim == 2


def agreement(head: moemesh.TrainableHead, params: Params, essays: Essays, vocab_size: int) -> float:
    """How often the head's likeliest token, of the whole vocabulary, is the model's."""
    embeddings, output = head.vocabulary(np.arange(vocab_size))
    guessed = np.asarray(head(params, essays.states[:, :-1], embeddings[essays.ids[:, 1:]]))
    is_reply = essays.is_reply[:, 1:]
    guesses, answers = ((states[is_reply] @ output.T).argmax(1) for states in (guessed, essays.states[:, 1:]))
    return float(np.mean(guesses == answers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a new folder for the head")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--essays", type=int, default=len(PROMPTS), help=f"of which {HELD_OUT} are held out")
    parser.add_argument("--tokens", type=int, default=176, help="in each essay")
    parser.add_argument("--steps", type=int, default=225)
    args = parser.parse_args()
    if args.essays <= HELD_OUT or args.steps < 1:
        parser.error(f"--essays must be over {HELD_OUT}, and --steps at least 1")

    # With more essays than prompts, each prompt is answered several times.
    texts = [PROMPTS[number * len(PROMPTS) // args.essays] for number in range(args.essays)]
    with moemesh.load(args.model) as engine:
        prompts = [engine.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]
        completions = engine.generate(prompts, max_tokens=args.tokens, temperature=0.7)
        model = engine.model
    essays = read_essays(model, prompts, [completion.token_ids for completion in completions])

    head = moemesh.TrainableHead(model)
    params = train(head, Essays(*(array[:-HELD_OUT] for array in essays)), args.steps)
    head.export(params, args.folder)
    held_out = Essays(*(array[-HELD_OUT:] for array in essays))
    print(f"top-1 agreement on held-out essays: {agreement(head, params, held_out, model.vocab_size):.1%}")


if __name__ == "__main__":
    main()
