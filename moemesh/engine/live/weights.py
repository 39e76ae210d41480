"""What the step reads and changes can replace: the weights, the placement and the adapters.

Every process has one of these. A change is first *staged*, on any thread and without touching them; only once all
processes have staged it is it committed, between two steps.
"""

import itertools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.convert.access import Access
from moemesh.convert.checkpoint import Checkpoint, check_same_copies
from moemesh.convert.loader import held_experts, place_shards, read_shards, set_placement
from moemesh.convert.matching import Binding
from moemesh.convert.model_files import ADAPTER_CONFIG_FILE
from moemesh.convert.peft import open_adapter, read_adapter
from moemesh.convert.updates import Arrays, OrbaxTree, bind_update, check_ties, open_update
from moemesh.engine.hosts.cluster import Cluster, everywhere
from moemesh.engine.live.adapter_pool import AdapterPool, build_adapter_pool
from moemesh.engine.live.array_checks import check_arrays, finite_program
from moemesh.engine.live.update_programs import lower_move, lower_write, scratch_for
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.programs import weights
from moemesh.errors import CheckpointError, MoemeshError, one_line
from moemesh.model.decoder import Decoder
from moemesh.model.matrix import matrices_of
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import ALL_DEVICES, owned, put
from moemesh.sharding.moves import plan_rounds
from moemesh.sharding.placement import EMPTY, Placement

type Commit = Callable[[Mapping[str, jax.Array]], None]  # takes the JAX arrays of an update, which only process 0 has

logger = logging.getLogger(__name__)


class LiveWeights:
    def __init__(
        self,
        model: Decoder,
        bindings: list[Binding],
        placement: Placement,
        compiler: Compiler,
        cluster: Cluster,
        access: Access,
    ) -> None:
        self.model = model
        self.placement = placement
        self.arrays = weights(model)
        self.version = 0
        self.adapter_pool = AdapterPool({}, {}, {})
        self.cluster = cluster
        self._access = access
        self._bindings = bindings
        self._compiler = compiler
        self._programs = compiler.programs
        self._experts = [binding.weight for binding in bindings if binding.experts is not None]
        self._routed = [matrix.name for matrix in matrices_of(model) if matrix.is_routed]
        self._staged: Commit | None = None
        self._scratch: list[list[jax.Array]] = []  # during a rebalance: for the experts, and for their adapters
        self._owned_version = -1
        self._tickets = itertools.count()
        self._stager = ThreadPoolExecutor(1, "moemesh-staging")

    def warm_up(self) -> None:
        if self._experts:
            self._move_program()
        if self._experts and self._programs.lora_rank:
            self._adapter_move_program()
        for binding in self._bindings:
            origin = binding.weight.origin
            for dtype in {origin.dtype, np.dtype(self.model.target.dtype)} if binding.is_float else [origin.dtype]:
                self._write_program(binding, dtype)
                finite_program(self._compiler, binding, binding.tensor_shape, dtype)

    def check_arrays(self, on_host: Mapping[str, np.ndarray], on_devices: Mapping[str, jax.Array]) -> None:
        """Refuses JAX arrays whose values do not fit the model. Staging sees only their shapes and types."""
        check_arrays(self.model, self._compiler, on_host, on_devices)

    def stage(self, kind: str, *arguments: Any) -> None:
        """Has every process prepare a change, and raises if any cannot.

        Process 0 opens the files before the others and checks them after, so all have read the same ones.
        """
        source = self._open(kind, arguments, None)
        if source:
            source.files.warn_if_stale()
        ticket = next(self._tickets)
        commit = source.files.commit if source else None
        self.cluster.send([type(self).__name__, "_stage_as_follower", ticket, commit, kind, *arguments])
        staged = self._stage(kind, arguments, source)
        replies = self.cluster.replies_to(ticket)
        for process, (problem, _) in replies.items():
            if problem:
                raise CheckpointError(f"in process {process}, {problem}")
        if source:
            source.files.check_unchanged()
            check_same_copies([source.samples, *(samples for _, samples in replies.values())])
        self._staged = staged

    def discard(self) -> None:
        self.cluster.send([type(self).__name__, "_discard_as_follower"])
        self._staged = None
        self._scratch = []

    def commit(self, on_devices: Mapping[str, jax.Array]) -> None:
        if self.cluster.process == 0:
            self.cluster.send([type(self).__name__, "commit", {}])
        assert self._staged is not None
        self._staged(on_devices)

    @everywhere
    def move(self, layers: list[int], rows: np.ndarray) -> Any:
        """Gives these layers their rows of a new placement. The result is ready once the devices have done so."""
        table = self.placement.physical_to_logical.copy()
        done = None
        try:
            for layer, row in zip(layers, rows, strict=True):
                done = self._move_layer(layer, plan_rounds(table[layer], row, self._programs.shape.devices))
                table[layer] = row
        except Exception as error:
            self.cluster.fail(error)
            raise
        finally:
            self.placement = Placement(table)
            set_placement(self.model, self._programs.mesh, self.placement)
            self.arrays = weights(self.model)
        return done

    def close(self) -> None:
        self._stager.shutdown(wait=False)
        self.arrays = []
        self.adapter_pool = AdapterPool({}, {}, {})
        self._staged = None
        self._experts = []
        self._bindings = []
        del self.model

    def _move_layer(self, layer: int, rounds: np.ndarray) -> Any:
        factors = self.adapter_pool.factors
        scratch = self._scratch
        arguments = [put(x, self._programs.replicated) for x in (np.array(layer, np.int32), rounds)]
        stacks, scratch[0], done = self._move_program()([w.get_value() for w in self._experts], scratch[0], *arguments)
        for weight, stack in zip(self._experts, stacks, strict=True):
            weight.set_value(stack)
        if factors:
            stacks = [x for name in self._routed for x in factors[name][:2]]
            stacks, scratch[1], done = self._adapter_move_program()(stacks, scratch[1], *arguments)
            for name, (a, b) in zip(self._routed, itertools.batched(stacks, 2), strict=True):
                factors[name] = factors[name]._replace(a=a, b=b)
        return done

    def _stage_moves(self) -> Commit:
        """A CPU device adopts NumPy's memory at loading, and would have to copy all of it at the first move."""
        self._move_program()  # compiled here, so that no step waits for it
        if self.adapter_pool.factors:
            self._adapter_move_program()
        mesh = self._programs.mesh
        shape = self._programs.shape

        def blank(buffer: Buffer) -> jax.Array:
            zeros = np.zeros(buffer.shard_shape(shape), buffer.dtype)
            whole = buffer.abstract(shape).shape
            return owned(jax.make_array_from_callback(whole, NamedSharding(mesh, buffer.spec), lambda _: zeros))

        buffers = (
            [weight.buffer for weight in self._experts],
            self._adapter_buffers() if self.adapter_pool.factors else [],
        )
        scratch = [[blank(scratch_for(buffer, shape)) for buffer in own] for own in buffers]
        stacks = [w.get_value() if self._owned_version == self.version else owned(w.get_value()) for w in self._experts]

        def commit(_: object) -> None:
            for weight, stack in zip(self._experts, stacks, strict=True):
                weight.set_value(stack)
            self._scratch, self._owned_version, self.arrays = scratch, self.version, weights(self.model)

        return commit

    def _open(self, kind: str, arguments: tuple[Any, ...], commit: str | None) -> Checkpoint | OrbaxTree | None:
        """The files that a change reads, if any. `commit` is the one that process 0 found for a hub id."""
        match kind, arguments:
            case "weights", (str(source), _):
                return open_update(self._access.find(source, commit=commit), self.model)
            case "adapter", (_, str(source)):
                return open_adapter(self._access.find(source, [ADAPTER_CONFIG_FILE], commit))
        return None

    def _stage(self, kind: str, arguments: tuple[Any, ...], source: Checkpoint | OrbaxTree | None) -> Commit:
        match kind, source:
            case "weights", None:
                return self._stage_weights(Arrays(*arguments), described=arguments[1])
            case "weights", OrbaxTree() as tree:
                return self._stage_weights(tree.restore(), described={})
            case "weights", Checkpoint() as checkpoint:
                return self._stage_weights(checkpoint, described={})
            case "adapter", (Checkpoint() | None) as adapter:
                return self._stage_adapter(arguments[0], adapter)
        assert kind == "moves"
        return self._stage_moves()

    def _stage_as_follower(self, ticket: int, commit: str | None, kind: str, *arguments: Any) -> None:
        def stage() -> None:
            try:
                source = self._open(kind, arguments, commit)
                self._staged = self._stage(kind, arguments, source)
                if source:
                    source.files.check_unchanged()
            except Exception as error:
                logger.warning("A change failed here: %s", error, exc_info=not isinstance(error, MoemeshError))
                self.cluster.send([ticket, [one_line(error), {}]])
            else:
                self.cluster.send([ticket, [None, source.samples if source else {}]])

        self._stager.submit(stage)

    def _discard_as_follower(self) -> None:
        self._scratch = []
        self._stager.submit(setattr, self, "_staged", None)

    def _stage_adapter(self, name: str, source: Checkpoint | None) -> Commit:
        """With no source the adapter is left out."""
        adapters = {key: adapter for key, adapter in self.adapter_pool.adapters.items() if key != name}
        adapters |= {} if source is None else {name: read_adapter(source, self.model)}
        adapter_pool = build_adapter_pool(
            adapters, self.model, self._programs.lora_rank, self._programs.mesh, self.placement
        )
        return lambda _: setattr(self, "adapter_pool", adapter_pool)

    def _stage_weights(self, update: Checkpoint | Arrays, described: dict[str, Any]) -> Commit:
        """`described` has the type and shape of each tensor that is on the devices already."""
        model = self.model
        mesh = self._programs.mesh
        bindings = bind_update(model, update, held_experts(mesh, self.placement))
        to_read = update.tensors.keys() - described.keys()
        check_ties(model, update, to_read)
        from_host = [binding for binding in bindings if not to_read.isdisjoint(binding.names())]
        shards = list(read_shards(model, from_host, update, mesh, self.placement, only=to_read))
        writes = [
            (name, partial(self._write, self._write_program(binding, np.dtype(described[name][0])), binding, place))
            for binding in (bindings if described else ())
            for name, place in binding.places()
            if name in described
        ]

        def commit(on_devices: Mapping[str, jax.Array]) -> None:
            self.arrays = []  # so that each old weight is freed before its successor is placed
            place_shards(model, shards, mesh)
            for name, write in writes:
                write(on_devices[name] if on_devices else np.zeros(described[name][1], described[name][0]))
            self.arrays = weights(model)
            self.version += 1

        return commit

    def _write(self, program: Any, binding: Binding, place: tuple[int, int], tensor: Any) -> None:
        entry, expert = place
        mesh = self._programs.mesh
        replicated = self._programs.replicated
        if binding.experts is None:
            sources = np.zeros(mesh.size, np.int32)
        else:
            row = self.placement.physical_to_logical[entry]
            sources = row if binding.is_fused else np.where(row == expert, 0, EMPTY).astype(np.int32)
        if isinstance(tensor, jax.Array):
            tensor = _on_one_device(tensor)
        copies = [jax.device_put(tensor, device) for device in mesh.local_devices]
        tensor = jax.make_array_from_single_device_arrays(tensor.shape, replicated, copies)
        where = put(np.array(entry, np.int32), replicated), put(sources, NamedSharding(mesh, P(ALL_DEVICES)))
        # Waiting keeps the copies of one tensor alive at a time.
        binding.weight.set_value(jax.block_until_ready(program(binding.weight.get_value(), tensor, *where)))

    def _move_program(self) -> jax.stages.Compiled:
        return self._compiler.get("the move of experts", lower_move, self._programs, [w.buffer for w in self._experts])

    def _adapter_move_program(self) -> jax.stages.Compiled:
        return self._compiler.get("the move of adapters", lambda: lower_move(self._programs, self._adapter_buffers()))

    def _adapter_buffers(self) -> list[Buffer]:
        buffers = adapter_buffers(self.model, self._programs.lora_rank)
        return [buffer for name in self._routed for buffer in buffers[name][:2]]

    def _write_program(self, binding: Binding, dtype: np.dtype) -> jax.stages.Compiled:
        name = f"the write of {next(binding.names())} {binding.tensor_shape} {dtype}"
        name += f", part {binding.source.part}, as {binding.weight.dtype}"
        return self._compiler.get(name, lower_write, self._programs, binding, dtype)


def _on_one_device(array: jax.Array) -> jax.Array:
    """`jax.device_put` would gather a sharded array on the host."""
    if not array.is_fully_replicated:
        devices = getattr(array.sharding, "mesh", None)
        assert devices is not None
        array = jax.jit(jax.lax.stop_gradient, out_shardings=NamedSharding(devices, P()))(array)
    return array.addressable_data(0)
