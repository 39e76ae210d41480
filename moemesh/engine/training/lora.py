"""Training a LoRA adapter on a loaded model. The loop and the optimiser are the caller's."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from moemesh import checks
from moemesh.convert.peft import Pair, write_adapter
from moemesh.defaults import MAX_RANK
from moemesh.engine.engine import Engine, core_of
from moemesh.engine.live.adapter_pool import as_stored
from moemesh.engine.requests.prompts import as_list, is_conversation
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.errors import InputError, brief
from moemesh.kernels.sequences import Sequences
from moemesh.model.adapters import Adapters, Factors
from moemesh.model.batch import PAGE_SIZE, Batch, Capacity
from moemesh.model.matrix import Matrix, matrices_of
from moemesh.model.weights import Source
from moemesh.sharding.mesh import DATA, put

type Params = dict[str, dict[str, Array]]  # "a" and "b" of each target, stacked over its layers

SHORTEST = 32  # examples are padded to this, times a power of two
# Spellings that checkpoints have, and transformers' modules do not.
_ONLY_IN_CHECKPOINTS = ("{expert}", "_linear.", "router.layer", "block_sparse_moe", "blocks.", "language_model.model")


class Lora:
    """A loss and its gradients for an adapter of `engine.model`, computed on its mesh between serving steps.

    Args:
        targets: "experts", and names of linear layers such as "q_proj".
        alpha: the change to a matrix is alpha / rank * b @ a. The default is twice the rank.
    """

    def __init__(
        self, engine: Engine, *, rank: int = 8, alpha: float | None = None, targets: Sequence[str] = ("experts",)
    ) -> None:
        self._core = core_of(engine)
        self._programs = self._core.programs
        self.sharding = self._programs.replicated  # of every array in `params`
        self.rank = checks.integer("rank", rank, 1, MAX_RANK)
        self.alpha = checks.number("alpha", 2 * rank if alpha is None else alpha, 0, 1e6, above=True)
        if self._programs.mesh.is_multi_process:
            raise InputError("training needs a mesh within one process")
        matrices = [matrix for matrix in matrices_of(engine.model) if matrix.axes[-2].name != "experts"]  # no routers
        targets = [targets] if isinstance(targets, str) else list(targets) or ["no target"]
        checks.known_names("target", targets, dict.fromkeys(map(_target_of, matrices)))
        # An expert's gate and up projections are one target, as they are one parameter in transformers.
        self._groups: dict[str, list[Matrix]] = {}
        for matrix in (matrix for matrix in matrices if _target_of(matrix) in targets):
            self._groups.setdefault(_module_name(matrix, matrix.weight.origin.layers[0]), []).append(matrix)
        self._groups = {name: sorted(group, key=lambda m: _spelling(m).part) for name, group in self._groups.items()}
        self._accumulate = jax.jit(self._add_loss_and_gradients, out_shardings=self.sharding)

    def init(self, seed: int = 0) -> Params:
        """float32, on the mesh. They change nothing at first, since each b is zero."""
        random = np.random.default_rng(checks.integer("seed", seed, 0, 2**64 - 1))
        params = {}
        for name, (first, *others) in self._groups.items():
            leading = len(first.weight.origin.layers), *[self._core.model.moe_shape[1]] * first.is_routed
            out, in_ = (axis.size for axis in first.axes[-2:])
            a = random.uniform(-1, 1, (*leading, self.rank, in_)) / math.sqrt(in_)
            params[name] = {"a": a, "b": np.zeros((*leading, out * (1 + len(others)), self.rank))}
        return jax.tree.map(lambda x: put(x.astype(np.float32), self.sharding), params)

    def loss_and_gradients(self, params: Params, examples: Sequence[tuple[Any, Any]]) -> tuple[Array, Params]:
        """The mean cross-entropy of the completions' tokens, and its gradients.

        Args:
            examples: pairs of a prompt (text, token ids or messages) and its completion (text or token ids).
                Text that answers messages gets an end token.
        """
        if not isinstance(examples, list | tuple) or not examples:
            raise InputError(f"examples must be a list of pairs of a prompt and its completion, not {brief(examples)}")
        encoded = list(map(self._encode, examples))
        rows = self._programs.shape.rows
        length = max(SHORTEST, 2 ** math.ceil(math.log2(max(len(tokens) - 1 for tokens, _ in encoded))))
        tokens = np.zeros((len(encoded) + -len(encoded) % rows, length + 1), np.int32)
        shares = np.zeros((len(tokens), length), np.float32)  # of the loss, for the token that follows each
        for row, (own, prompt_length) in enumerate(encoded):
            tokens[row, : len(own)] = own
            shares[row, prompt_length - 1 : len(own) - 1] = 1
        shares /= shares.sum()
        params = jax.device_put(params, self.sharding)
        total = jax.device_put((np.float32(0), jax.tree.map(jnp.zeros_like, params)), self.sharding)

        def arguments(first: int) -> tuple[Any, ...]:
            table = self._core.placement.physical_to_logical
            own = slice(first, first + rows)
            return total, params, weights, table, tokens[own], shares[own]

        with self._core.unchanging_weights() as weights:
            self._accumulate.lower(*arguments(0)).compile()  # here, so that serving does not wait for it
            for first in range(0, len(tokens), rows):
                total = jax.block_until_ready(
                    self._core.call_between_steps(partial(self._accumulate, *arguments(first)))
                )
        return total

    def export(self, params: Params, folder: str | os.PathLike[str]) -> Path:
        """Writes a new folder in PEFT's format, which `Engine.load_adapter` takes too."""

        def pairs() -> Iterator[tuple[str, Pair]]:
            for name, (first, *_) in self._groups.items():
                a, b = (np.asarray(params[name][side], np.float32) for side in "ab")
                for entry, layer in enumerate(first.weight.origin.layers):
                    # PEFT looks for KDA's forget gate where transformers has moved it.
                    module = _module_name(first, layer).replace("self_attn.f_", "self_attn.forget_gate.f_")
                    yield module, (a[entry], b[entry])

        return write_adapter(folder, dict(pairs()), self.alpha, self._core.facts.name)

    def _encode(self, example: Any) -> tuple[list[int], int]:
        if not isinstance(example, list | tuple) or len(example) != 2:
            raise InputError(f"an example is a pair of a prompt and its completion, not {brief(example)}")
        prompt, completion = map(as_list, example)
        prompts = self._core.prompts
        tokens = prompts.encode_chat(prompt, None, {}) if is_conversation(prompt) else prompts.encode(prompt)
        if isinstance(completion, str):
            tokenizer = prompts.need_tokenizer("a text completion")
            ends = [*tokenizer.eos_token_ids[-1:]] if is_conversation(prompt) else []
            completion = tokenizer.encode(completion, add_special_tokens=False, token_limit=prompts.max_context) + ends
        return prompts.encode(tokens + prompts.encode(completion), new_tokens=0), len(tokens)

    def _add_loss_and_gradients(self, total: Any, params: Params, *inputs: Any) -> Any:
        return jax.tree.map(jnp.add, total, jax.value_and_grad(self._loss)(params, *inputs))

    def _loss(self, params: Params, weights: list[Array], table: Array, tokens: Array, shares: Array) -> Array:
        programs = self._programs
        buffers = adapter_buffers(self._core.model, self.rank)
        factors = {}
        specs = {}
        for name, group in self._groups.items():
            parts = jnp.split(params[name]["b"] * (self.alpha / self.rank), len(group), axis=-2)
            for matrix, b in zip(group, parts, strict=True):
                sides = list(zip((params[name]["a"], b), buffers[matrix.name][:2], strict=True))
                factors[matrix.name] = [as_stored(x, buffer.axes, programs.shape, table) for x, buffer in sides]
                specs[matrix.name] = [buffer.spec for _, buffer in sides]

        def row_loss(weights: list[Array], factors: Any, tokens: Array, shares: Array) -> Array:
            model = programs.model(weights)
            (tokens,) = tokens
            (shares,) = shares
            batch = _whole_sequence(tokens[:-1], Adapters({name: Factors(*x) for name, x in factors.items()}, None))
            buffers = model.cache_buffers(Capacity(len(shares) // PAGE_SIZE, PAGE_SIZE, 1, len(shares)))
            cache = jax.tree.map(lambda x: jnp.zeros(x.shard_shape(programs.shape), x.dtype), buffers)
            logits = model.logits(model(batch, cache)[0], batch.size)
            return -(jax.nn.log_softmax(logits)[batch.positions, tokens[1:]] * shares).sum(keepdims=True)

        inputs = [weight.sharding.spec for weight in programs.weights], specs, P(DATA), P(DATA)
        sharded = jax.shard_map(row_loss, mesh=programs.mesh, in_specs=inputs, out_specs=P(DATA), check_vma=False)
        return sharded(weights, factors, tokens, shares).sum()


def _whole_sequence(token_ids: Array, adapters: Adapters) -> Batch:
    """Padding follows the real tokens, so it changes nothing in them."""
    size = jnp.int32(len(token_ids))
    zero = jnp.zeros(1, jnp.int32)
    positions = jnp.arange(len(token_ids))
    pages = jnp.arange(len(token_ids) // PAGE_SIZE)[None]
    sequences = Sequences(jnp.int32(1), jnp.int32(0), zero, size[None], size[None], zero, pages, 0 * positions)
    return Batch(size, token_ids, positions, positions, sequences, adapters, is_training=True)


def _spelling(matrix: Matrix) -> Source:
    return min(matrix.sources, key=lambda source: sum(part in source.name for part in _ONLY_IN_CHECKPOINTS))


def _module_name(matrix: Matrix, layer: int) -> str:
    return _spelling(matrix).name.format(layer=layer).removesuffix(".weight")


def _target_of(matrix: Matrix) -> str:
    return "experts" if matrix.is_routed else _module_name(matrix, 0).rpartition(".")[2]
