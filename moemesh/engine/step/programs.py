"""The programs that run on the mesh.

A step is a forward pass and then the sampler. They are two programs so that the host can work out which tokens
a grammar allows while the forward pass runs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.engine.cache.buffers import DeviceState, memory_buffers
from moemesh.engine.requests.options import MAX_LOGIT_BIASES
from moemesh.engine.requests.sampling_settings import SETTINGS_WORDS
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.engine.step.batch_invariance import cpu_options
from moemesh.engine.step.gpu_options import gpu_options
from moemesh.engine.step.inputs import ON_DEVICE, Bucket
from moemesh.engine.step.sampler import SamplerInput, SamplerOutput, Stages, sample
from moemesh.kernels.usage import Usage, recording
from moemesh.kernels.zeros import zeros
from moemesh.model.adapters import Adapters
from moemesh.model.batch import Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import ALL_DEVICES, DATA, TENSOR

HEAD_ROWS = 64


class Trace(NamedTuple):
    """What a forward pass leaves on the devices, for the requests that ask for it."""

    hidden: Any  # float32 [rows, tokens, hidden]
    slots: Any  # int32 [rows, moe_layers, tokens padded for the tensor group, top_k]; None without experts


class Programs:
    """Lowers the programs from shapes alone, so the model may be abstract and the devices absent.

    Inputs and results have a leading axis of data rows.
    """

    def __init__(self, model: Decoder, mesh: Mesh, capacity: Capacity, sampled_vocab: int, lora_rank: int = 0) -> None:
        self.mesh = mesh
        self.shape = model.target.mesh
        self._sampled_vocab = sampled_vocab
        self._graph, state = nnx.split(model)
        self._structure = jax.tree.structure(state)
        self.weights = [self.abstract(variable.buffer) for variable in _variables(state)]
        self._hidden_size = model.hidden_size
        self._page_size = capacity.page_size
        self.kernels = model.target.kernels
        self._cpu_options = cpu_options(model)
        self.usage: Usage = {}  # of the programs lowered so far
        self._buffers = memory_buffers(model, capacity)
        self.memory = jax.tree.map(self.abstract, self._buffers)
        self.lora_rank, self._factors = lora_rank, jax.tree.map(self.abstract, adapter_buffers(model, lora_rank))
        self._moe_layers = model.moe_shape[0]
        self._top_k = model.moe.router.rule.top_k if model.moe else 0
        self.by_row = NamedSharding(mesh, P(DATA))
        self.replicated = NamedSharding(mesh, P())
        self._trace = Trace(self.by_row, NamedSharding(mesh, P(DATA, None, TENSOR)))
        # Process 0 reads all rows' results, so across hosts each device gets a copy.
        self._for_host = NamedSharding(mesh, P()) if mesh.is_multi_process else self.by_row

    def lower_forward(self, bucket: Bucket) -> jax.stages.Lowered:
        """(weights, adapters' factors, memory, words) -> (memory, a `SamplerInput`, a `Trace`, each slot's tokens)"""

        def forward(weights: list[Array], factors: Any, memory: DeviceState, words: Array) -> tuple[Any, ...]:
            model = self.model(weights)
            batch, settings, rank_ranges = bucket.unpack(words[0])
            sequences = batch.sequences
            adapters = factors and Adapters(factors, rank_ranges[sequences.owners])
            drawn = memory.last_tokens[sequences.request_slots]  # only decodes use it, and they come first
            drawn = jnp.pad(drawn, (0, bucket.tokens - bucket.sequences))
            token_ids = jnp.where(batch.token_ids == ON_DEVICE, drawn, batch.token_ids)
            history = _set(memory.history.ravel(), batch.places, token_ids).reshape(memory.history.shape)
            own_page = jnp.where(batch.places < 0, -1, batch.positions // self._page_size)
            page_table = _set(
                memory.page_table,
                (sequences.request_slots[sequences.owners], own_page),
                batch.places // self._page_size,
            )

            sequences = sequences._replace(page_table=page_table[sequences.request_slots])
            batch = batch._replace(token_ids=token_ids, sequences=sequences, adapters=adapters)
            hidden, cache, slots = model(batch, memory.cache)
            with jax.named_scope("head"):
                last_query = sequences.first_query + sequences.queries - 1  # -1 for padding
                logits = model.logits(hidden[last_query], sequences.size)[:, : self._sampled_vocab]
            choice = SamplerInput(logits, settings, sequences.length, sequences.request_slots)
            counts = None if slots is None else _count(slots, model.target.slots(model.moe_shape[1]))
            return (
                DeviceState(cache, page_table, history, memory.last_tokens),
                *_as_row((choice, Trace(hidden, slots))),
                counts,
            )

        factors = self._factors if bucket.has_adapters else None
        arguments = self.weights, factors, self.memory, self._rows_of((bucket.words,))
        results = _shardings(self.memory), self.by_row, self._trace, self.replicated
        return self.lower(forward, arguments, results, donate=(2,))

    def lower_sampler(self, sequences: int, stages: Stages = Stages.ALL) -> jax.stages.Lowered:
        """(last tokens, page table, history, a `SamplerInput`, biases, banned tokens) -> (last tokens, draws)"""

        def sampler(last_tokens: Array, page_table: Array, history: Array, *inputs: Any) -> tuple[Array, SamplerOutput]:
            choice, biases, banned = jax.tree.map(lambda x: x[0], inputs)
            draws = sample(choice, biases, banned, page_table, history, stages, self.kernels)
            return _set(last_tokens, choice.request_slots, draws.tokens), _as_row(draws)

        logits = self._rows_of((sequences, self._sampled_vocab), jnp.float32)
        each = self._rows_of((sequences,))
        choice = SamplerInput(logits, self._rows_of((sequences, SETTINGS_WORDS)), each, each)
        memory = self.memory.last_tokens, self.memory.page_table, self.memory.history
        arguments = *memory, choice, *self.sampler_extras(sequences)
        return self.lower(sampler, arguments, (self.by_row, self._for_host), donate=(0,))

    def sampler_extras(self, sequences: int) -> tuple[Any, Any]:
        """The shapes of the biases and the banned tokens."""
        banned = self._rows_of((sequences, -(-self._sampled_vocab // 32)), jnp.uint32)
        return self._rows_of((sequences, 2, MAX_LOGIT_BIASES)), banned

    def lower_request_slot_copy(self) -> jax.stages.Lowered:
        """(memory, the words of a `RequestSlotCopy`) -> memory"""

        def copy_request_slot(memory: DeviceState, words: Array) -> DeviceState:
            source = words[0, 0]
            target = words[0, 1]
            pages = words[0, 2:]
            request_slot = jnp.maximum(target, 0)

            def copy_state(buffer: Buffer, states: Array) -> Array:
                if not buffer.is_per_request:
                    return states
                return lax.dynamic_update_index_in_dim(
                    states, states[:, jnp.where(source < 0, request_slot, source)], request_slot, 1
                )

            cache = jax.tree.map(copy_state, self._buffers.cache, memory.cache)
            return memory._replace(cache=cache, page_table=_set(memory.page_table, target, pages))

        words = self._rows_of((2 + self.memory.page_table.shape[1],))
        return self.lower(copy_request_slot, (self.memory, words), _shardings(self.memory), donate=(0,))

    def lower_head(self) -> jax.stages.Lowered:
        """(weights, hidden states [rows, HEAD_ROWS, hidden]) -> logits [rows, HEAD_ROWS, vocab]"""

        def head(weights: list[Array], hidden: Array) -> Array:
            return self.model(weights).logits(hidden[0], jnp.int32(HEAD_ROWS))[None]

        hidden = self._rows_of((HEAD_ROWS, self._hidden_size), jnp.float32)
        return self.lower(head, (self.weights, hidden), self._for_host)

    def lower_gather(self, bucket: Bucket) -> jax.stages.Lowered:
        """Brings a forward pass's `Trace` to process 0."""
        hidden = self._rows_of((bucket.tokens, self._hidden_size), jnp.float32)
        shape = self.shape.rows, self._moe_layers, bucket.tokens + -bucket.tokens % self.shape.tp, self._top_k
        slots = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self._trace.slots) if self._moe_layers else None
        return jax.jit(lambda trace: trace, out_shardings=self.replicated).lower(Trace(hidden, slots))

    def lower_blank_memory(self) -> jax.stages.Lowered:
        def blank(buffer: Buffer) -> Array:
            return zeros(buffer.shard_shape(self.shape), buffer.dtype, version=self.kernels.attention)

        def blank_memory() -> DeviceState:
            return jax.tree.map(blank, self._buffers)

        return self.lower(blank_memory, (), _shardings(self.memory))

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return lowered.compile(gpu_options() if self.mesh.devices.flat[0].platform == "gpu" else self._cpu_options)

    def lower(self, function: Any, arguments: tuple, results: Any, donate: tuple[int, ...] = ()) -> jax.stages.Lowered:
        inputs = jax.tree.map(lambda array: array.sharding.spec, arguments)
        outputs = jax.tree.map(lambda sharding: P(DATA) if sharding is self._for_host else sharding.spec, results)
        sharded = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        # GPU kernels read the architecture from the default device. The other settings are the caller's to
        # change for their own code, and must not change ours.
        with (
            jax.default_device(next(iter(self.mesh.local_devices), self.mesh.devices.flat[0])),
            jax.enable_x64(False),
            jax.numpy_rank_promotion("allow"),
            recording(self.usage),
        ):
            return jax.jit(sharded, out_shardings=results, donate_argnums=donate).lower(*arguments)

    def model(self, weights: list[Array]) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights))

    def abstract(self, buffer: Buffer) -> jax.ShapeDtypeStruct:
        return buffer.abstract(self.shape).update(sharding=NamedSharding(self.mesh, buffer.spec))

    def _rows_of(self, shape: tuple[int, ...], dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct((self.shape.rows, *shape), dtype, sharding=self.by_row)


def weights(model: Decoder) -> list[Array]:
    """The model's arrays as a flat list, which is the quickest tree to pass to a program."""
    return jax.tree.leaves(nnx.state(model))


def _count(slots: Array, count: int) -> Array:
    """[layers, count]: how often each slot is among all devices' `slots` [layers, tokens, top_k]."""
    places = jnp.arange(len(slots))[:, None, None], slots
    counts = jnp.zeros((len(slots), count), jnp.int32).at[places].add(1, mode="drop", wrap_negative_indices=False)
    return lax.psum(counts, ALL_DEVICES)


def _variables(state: Any) -> list[Any]:
    return jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, abstract)


def _as_row(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def _set(array: Array, index: Any, values: Array) -> Array:
    """Skips the indices of -1, which padding has."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)
