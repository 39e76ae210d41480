"""The programs that run on the mesh: the step, and the output head on its own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.engine.inputs import ON_DEVICE, Bucket
from moemesh.engine.options import MAX_LOGIT_BIASES
from moemesh.engine.sampler import Biases, Draws, sample
from moemesh.model.batch import Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import DATA, Axis

HEAD_ROWS = 64


class Memory(NamedTuple):
    """What stays on the devices from one step to the next. Each step updates it in place."""

    cache: Any
    history: Any  # int32 [pages, page_size]: the token at each place in the cache, for the penalties
    last_tokens: Any  # int32 [seats]: each sequence's latest draw


def memory_buffers(model: Decoder, capacity: Capacity) -> Memory:
    rows, int32 = model.target.mesh.rows, jnp.dtype(jnp.int32)
    history = Buffer((Axis("pages", rows * capacity.pages), Axis("page_size", capacity.page_size)), int32)
    return Memory(model.cache_buffers(capacity), history, Buffer((Axis("seats", rows * capacity.seats),), int32))


class Programs:
    """Lowers the programs from shapes alone, so the model may be abstract and the devices absent.

    A program's first argument is `weights(model)`.
    """

    def __init__(self, model: Decoder, mesh: Mesh, capacity: Capacity, sampled_vocab: int) -> None:
        self._mesh, self._shape, self._sampled_vocab = mesh, model.target.mesh, sampled_vocab
        self._graph, state = nnx.split(model)
        self._structure = jax.tree.structure(state)
        self._weights = [self._abstract(variable.buffer) for variable in _variables(state)]
        self._hidden_size = model.hidden_size
        self.memory = jax.tree.map(self._abstract, memory_buffers(model, capacity))
        self.by_row = NamedSharding(mesh, P(DATA))

    def lower_step(self, bucket: Bucket) -> jax.stages.Lowered:
        """(weights, memory, words, biases) -> (memory, draws, hidden states), all but two by data row."""

        def step(weights: list[Array], memory: Memory, words: Array, biases: Biases) -> tuple[Memory, Draws, Array]:
            model, (batch, settings) = self._model(weights), bucket.unpack(words[0])
            sequences = batch.sequences
            last_query = sequences.first_query + sequences.queries - 1  # -1 for padding

            drawn = memory.last_tokens[sequences.seats]  # only decodes use it, and they come first
            drawn = jnp.pad(drawn, (0, bucket.tokens - bucket.sequences))
            batch = batch._replace(token_ids=jnp.where(batch.token_ids == ON_DEVICE, drawn, batch.token_ids))
            history = (
                memory.history.ravel().at[batch.places].set(batch.token_ids, mode="drop", wrap_negative_indices=False)
            )
            history = history.reshape(memory.history.shape)

            hidden, cache = model(batch, memory.cache)
            with jax.named_scope("sample"):
                logits = model.logits(hidden[last_query], sequences.size)[:, : self._sampled_vocab]
                draws = sample(logits, settings, jax.tree.map(lambda x: x[0], biases), sequences, history)
            last_tokens = memory.last_tokens.at[sequences.seats].set(
                draws.tokens, mode="drop", wrap_negative_indices=False
            )
            return Memory(cache, history, last_tokens), jax.tree.map(lambda x: x[None], draws), hidden[None]

        bias_shape = bucket.sequences, MAX_LOGIT_BIASES
        biases = Biases(self._rows_of(bias_shape, jnp.int32), self._rows_of(bias_shape, jnp.float32))
        arguments = self._weights, self.memory, self._rows_of((bucket.words,), jnp.int32), biases
        return self._lower(step, arguments, (_specs(self.memory), P(DATA), P(DATA)), donate=(1,))

    def lower_head(self) -> jax.stages.Lowered:
        """(weights, hidden states [rows, HEAD_ROWS, hidden]) -> logits [rows, HEAD_ROWS, vocab]"""

        def head(weights: list[Array], hidden: Array) -> Array:
            return self._model(weights).logits(hidden[0], jnp.int32(HEAD_ROWS))[None]

        return self._lower(head, (self._weights, self._rows_of((HEAD_ROWS, self._hidden_size), jnp.float32)), P(DATA))

    def lower_blank_memory(self) -> jax.stages.Lowered:
        def blank_memory() -> Memory:
            return jax.tree.map(lambda x: jnp.zeros(x.sharding.shard_shape(x.shape), x.dtype), self.memory)

        return self._lower(blank_memory, (), _specs(self.memory))

    def _lower(self, function: Any, arguments: tuple, results: Any, donate: tuple[int, ...] = ()) -> jax.stages.Lowered:
        sharded = jax.shard_map(
            function, mesh=self._mesh, in_specs=_specs(arguments), out_specs=results, check_vma=False
        )
        shardings = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), results)
        # GPU kernels read the architecture from the default device. The other settings are the caller's to
        # change for their own code, and must not change ours.
        with (
            jax.default_device(self._mesh.devices.flat[0]),
            jax.enable_x64(False),
            jax.numpy_rank_promotion("allow"),
        ):
            return jax.jit(sharded, out_shardings=shardings, donate_argnums=donate).lower(*arguments)

    def _model(self, weights: list[Array]) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights))

    def _abstract(self, buffer: Buffer) -> jax.ShapeDtypeStruct:
        return buffer.abstract(self._shape).update(sharding=NamedSharding(self._mesh, buffer.spec))

    def _rows_of(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct((self._shape.rows, *shape), dtype, sharding=self.by_row)


def weights(model: Decoder) -> list[Array]:
    """The model's arrays as a flat list, which is the quickest tree to pass to a program."""
    return jax.tree.leaves(nnx.state(model))


def _variables(state: Any) -> list[Any]:
    return jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _specs(abstract: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, abstract)
