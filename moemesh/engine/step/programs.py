"""The programs that run on the mesh, with the shapes and shardings of their arguments.

A step is a forward pass and then the sampler. They are two programs so that the host can work out which tokens
a grammar allows while the forward pass runs.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Lowered
from jax.typing import DTypeLike

from moemesh.engine.cache.buffers import DeviceState, state_buffers
from moemesh.engine.requests.options import MAX_LOGIT_BIASES
from moemesh.engine.requests.prompt_scores import GivenTokens, TokenScores
from moemesh.engine.requests.sampling_settings import SETTINGS_WORDS
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.engine.step.batch_invariance import cpu_options
from moemesh.engine.step.forward import Activations, ForwardOutput, add_row_axis, forward_pass, set_unless_padding
from moemesh.engine.step.gpu_options import gpu_options
from moemesh.engine.step.inputs import Bucket
from moemesh.engine.step.sampler import SamplerInput, SamplerOutput, Stages, sample
from moemesh.engine.step.scores import score_tokens
from moemesh.kernels.rounding import ceil_div, round_up
from moemesh.kernels.usage import Usage, recording
from moemesh.kernels.zeros import zeros
from moemesh.model.adapters import Factors
from moemesh.model.cache import CacheBuffer, CacheKind, Capacity
from moemesh.model.decoder import Decoder, LayeredModel
from moemesh.model.drafter import Drafter
from moemesh.model.heads.head import DraftHead
from moemesh.model.runs import pending_buffers
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import DATA, TENSOR
from moemesh.type_aliases import PyTree

HEAD_ROWS = 64  # the hidden states that each data row takes in one run of the output head alone


class Programs:
    """Lowers the programs from shapes alone, so the model may be abstract and the devices absent.

    Inputs and results have a leading axis of data rows. Inside a program, each row sees that axis with length 1.
    """

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        capacity: Capacity,
        sampled_vocab: int,
        lora_rank: int = 0,
        drafter: Drafter | None = None,
    ) -> None:
        self.mesh = mesh
        self.shape = model.target.mesh  # of the mesh: its rows, tp and devices
        self.kernels = model.target.kernels
        self.lora_rank = lora_rank
        self.usage: Usage = {}  # the kernels in the programs lowered so far

        self.sampled_vocab = sampled_vocab
        self.hidden_size = model.hidden_size
        self.head_width = model.hidden_size  # of the states that a drafter gets
        self._wide_head = None  # abstract; one that takes more than the final hidden states
        if isinstance(drafter, DraftHead) and drafter.state_width != model.hidden_size:
            self.head_width = drafter.state_width
            self._wide_head = jax.tree.map(lambda array: ShapeDtypeStruct(array.shape, array.dtype), drafter)
        self._moe_layers = model.moe_shape[0]
        self._top_k = model.moe.router.rule.top_k if model.moe else 0
        self._cpu_options = cpu_options(model)

        self.by_row = NamedSharding(mesh, P(DATA))
        self.replicated = NamedSharding(mesh, P())
        self._activation_shardings = Activations(self.by_row, NamedSharding(mesh, P(DATA, None, TENSOR)))
        # Process 0 reads all rows' results, so across hosts each device gets a copy. `lower` knows this by identity.
        self.for_host = NamedSharding(mesh, P()) if mesh.is_multi_process else self.by_row

        # The shapes of the large arguments.
        self._graph, variables = nnx.split(model)
        self._structure = jax.tree.structure(variables)
        weights = jax.tree.leaves(variables, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self.weights = [self.abstract(weight.buffer) for weight in weights]
        self.state_buffers = state_buffers(model, capacity, drafter)
        self.state: DeviceState[ShapeDtypeStruct] = jax.tree.map(self.abstract, self.state_buffers)
        self._factors = {}
        for name, buffers in adapter_buffers(model, lora_rank).items():
            self._factors[name] = Factors._make(self.abstract(buffer) for buffer in buffers)

    def lower_forward(self, bucket: Bucket) -> Lowered:
        """The first half of a step. It consumes the state, and returns the new one."""

        def forward(
            weights: list[Array], factors: dict[str, Factors] | None, state: DeviceState[Array], packed: Array
        ) -> ForwardOutput:
            model = self.model(weights)
            inputs = bucket.unpack(packed[0])
            return forward_pass(
                model, factors, state, inputs, self.sampled_vocab, has_runs=bucket.has_runs, head=self._wide_head
            )

        factors = self._factors if bucket.has_adapters else None
        packed = self.rows_of((bucket.packed_length,))
        pending = shardings_of(self.pending(bucket))
        results = ForwardOutput._make(
            [shardings_of(self.state), self.by_row, self._activation_shardings, self.replicated, pending, self.by_row]
        )
        return self.lower(forward, (self.weights, factors, self.state, packed), results, donate=(2,))

    def pending(self, bucket: Bucket) -> PyTree:
        """The shapes of a bucket's `ForwardOutput.pending`."""
        if not bucket.has_runs:
            return None
        return jax.tree.map(self.abstract, pending_buffers(self.model(self.weights), bucket.sequences))

    def lower_sampler(self, sequences: int, stages: Stages = Stages.ALL) -> Lowered:
        """The second half of a step. It consumes the state's `last_tokens`, and returns the new ones."""

        def sampler(
            last_tokens: Array, page_table: Array, history: Array, inputs: SamplerInput, biases: Array, banned: Array
        ) -> tuple[Array, SamplerOutput]:
            inputs = jax.tree.map(lambda array: array[0], inputs)
            output = sample(inputs, biases[0], banned[0], page_table, history, stages, self.kernels)
            last_tokens = set_unless_padding(last_tokens, inputs.request_slots, output.tokens)
            return last_tokens, add_row_axis(output)

        logits = self.rows_of((sequences, self.sampled_vocab), jnp.float32)
        settings = self.rows_of((sequences, SETTINGS_WORDS))
        per_sequence = self.rows_of((sequences,))
        inputs = SamplerInput._make([logits, settings, per_sequence, per_sequence])
        biases, banned = self.sampler_extras(sequences)
        arguments = (self.state.last_tokens, self.state.page_table, self.state.history, inputs, biases, banned)
        return self.lower(sampler, arguments, (self.by_row, self.for_host), donate=(0,))

    def sampler_extras(self, sequences: int) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
        """The shapes of the sampler's biases and banned tokens."""
        mask_words = ceil_div(self.sampled_vocab, 32)
        biases = self.rows_of((sequences, 2, MAX_LOGIT_BIASES))
        banned = self.rows_of((sequences, mask_words), jnp.uint32)
        return biases, banned

    def lower_request_slot_copy(self) -> Lowered:
        """Makes one `RequestSlotCopy` in each row. A row whose target is -1 changes nothing."""
        table_width = self.state.page_table.shape[1]

        def copy_request_slot(state: DeviceState[Array], packed: Array) -> DeviceState[Array]:
            source = packed[0, 0]
            target = packed[0, 1]
            pages = packed[0, 2 : 2 + table_width]
            written = jnp.maximum(target, 0)

            def copy_state(buffer: CacheBuffer, array: Array) -> Array:
                if buffer.kind is not CacheKind.STATE:
                    return array
                read = jnp.where(source < 0, written, source)  # without a source, it is copied onto itself
                return lax.dynamic_update_index_in_dim(array, array[:, read], written, 1)

            cache = jax.tree.map(copy_state, self.state_buffers.cache, state.cache)
            page_table = set_unless_padding(state.page_table, target, pages)
            window_table = state.window_table
            if window_table is not None:
                window_table = set_unless_padding(window_table, target, packed[0, 2 + table_width :])
            return state._replace(cache=cache, page_table=page_table, window_table=window_table)

        tables = 1 if self.state.window_table is None else 2
        packed = self.rows_of((2 + tables * table_width,))
        return self.lower(copy_request_slot, (self.state, packed), shardings_of(self.state), donate=(0,))

    def lower_head(self) -> Lowered:
        """The output head alone: from hidden states [rows, HEAD_ROWS, hidden] to logits [rows, HEAD_ROWS, vocab]."""

        def head(weights: list[Array], hidden: Array) -> Array:
            logits = self.model(weights).logits(hidden[0], jnp.int32(HEAD_ROWS))
            return logits[None]

        hidden = self.rows_of((HEAD_ROWS, self.hidden_size), jnp.float32)
        return self.lower(head, (self.weights, hidden), self.for_host)

    def lower_scores(self) -> Lowered:
        """As `lower_head`, but it gives only the scores of the tokens that follow the states."""

        def scores(weights: list[Array], given: GivenTokens[Array]) -> TokenScores[Array]:
            given = jax.tree.map(lambda array: array[0], given)
            logits = self.model(weights).logits(given.hidden, jnp.int32(HEAD_ROWS))
            return add_row_axis(score_tokens(logits, given, self.kernels))

        given = GivenTokens(
            hidden=self.rows_of((HEAD_ROWS, self.hidden_size), jnp.float32),
            token_ids=self.rows_of((HEAD_ROWS,)),
            temperatures=self.rows_of((HEAD_ROWS,), jnp.float32),
            vocab_sizes=self.rows_of((HEAD_ROWS,)),
        )
        return self.lower(scores, (self.weights, given), self.for_host)

    def lower_gather(self, bucket: Bucket) -> Lowered:
        """Brings a forward pass's `Activations` from all hosts to process 0."""
        hidden = self.rows_of((bucket.tokens, self.hidden_size), jnp.float32)
        slots = None
        if self._moe_layers:
            padded_tokens = round_up(bucket.tokens, self.shape.tp)
            shape = (self.shape.rows, self._moe_layers, padded_tokens, self._top_k)
            slots = ShapeDtypeStruct(shape, jnp.int32, sharding=self._activation_shardings.slots)
        gather = jax.jit(lambda activations: activations, out_shardings=self.replicated)
        return gather.lower(Activations(hidden, slots))

    def lower_blank_state(self) -> Lowered:
        """Makes the state, all zeros, on the devices."""

        def blank(buffer: Buffer) -> Array:
            return zeros(buffer.shard_shape(self.shape), buffer.dtype, version=self.kernels.attention)

        def blank_state() -> DeviceState[Array]:
            return jax.tree.map(blank, self.state_buffers)

        return self.lower(blank_state, (), shardings_of(self.state))

    def lower(
        self,
        function: Callable[..., PyTree],
        arguments: tuple[PyTree, ...],
        result_shardings: PyTree,
        donate: tuple[int, ...] = (),
    ) -> Lowered:
        """Lowers a function that each device runs on its own shards. `arguments` holds shapes with shardings."""
        in_specs = jax.tree.map(lambda array: array.sharding.spec, arguments)
        out_specs = jax.tree.map(self._computed_spec, result_shardings)
        sharded = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

        # GPU kernels read the architecture from the default device. The other settings are the caller's to
        # change for their own code, and must not change ours.
        local_devices = self.mesh.local_devices
        device = local_devices[0] if local_devices else self.mesh.devices.flat[0]
        with (
            jax.default_device(device),
            jax.enable_x64(False),
            jax.numpy_rank_promotion("allow"),
            recording(self.usage),
        ):
            return jax.jit(sharded, out_shardings=result_shardings, donate_argnums=donate).lower(*arguments)

    def compile(self, lowered: Lowered) -> Compiled:
        if self.mesh.devices.flat[0].platform == "gpu":
            return lowered.compile(gpu_options())
        return lowered.compile(self._cpu_options)

    def model(self, weights: list[Array] | list[ShapeDtypeStruct]) -> Decoder:
        """Rebuilds the model around the arrays that a program was given, in the order of `weight_arrays`."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights))

    def abstract(self, buffer: Buffer) -> ShapeDtypeStruct:
        """A buffer's shape, with its sharding on this mesh."""
        return buffer.abstract(self.shape).update(sharding=NamedSharding(self.mesh, buffer.spec))

    def rows_of(self, shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> ShapeDtypeStruct:
        """The shape of an array of which each data row has its own."""
        return ShapeDtypeStruct((self.shape.rows, *shape), dtype, sharding=self.by_row)

    def own_row(self, array: Array) -> Array:
        """Inside a program, this data row's part of an argument that has the sharding `for_host`."""
        return array[0] if self.for_host is self.by_row else array[lax.axis_index(DATA)]

    def _computed_spec(self, sharding: NamedSharding) -> P:
        """How a result is split as it is computed. One for the host is computed by row, and may then be gathered."""
        return P(DATA) if sharding is self.for_host else sharding.spec


def weight_arrays(model: LayeredModel) -> list[Array]:
    """The model's arrays as a flat list, which is the quickest tree to pass to a program."""
    return jax.tree.leaves(nnx.state(model))


def shardings_of(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda shape: shape.sharding, shapes)
