"""What the step reads and changes can replace: the weights, the placement and the adapters.

A change is first *staged*: read and checked on any thread, without touching what the step reads. Only once all
processes have staged it is it *committed*, between two steps.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import assert_never

import jax
import numpy as np

from moemesh.convert.access import Access
from moemesh.convert.checkpoint import Checkpoint, check_same_copies
from moemesh.convert.loader import set_placement
from moemesh.convert.matching import Binding, expected_tensors
from moemesh.convert.model_files import ADAPTER_CONFIG_FILE
from moemesh.convert.peft import open_adapter, read_adapter
from moemesh.convert.safetensors import Tensor
from moemesh.convert.saving import SavedHead
from moemesh.convert.update_sources import Arrays, OrbaxTree, open_update
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.hosts.messages import StageReply
from moemesh.engine.hosts.orders import (
    ArrayType,
    BeginRebalance,
    Change,
    DiscardChange,
    LoadAdapter,
    LoadAdapterArrays,
    StageChange,
    UnloadAdapter,
    UpdateFromArrays,
    UpdateFromFiles,
)
from moemesh.engine.live.adapter_pool import AdapterPool
from moemesh.engine.live.adapter_writer import AdapterWriter, PoolChange
from moemesh.engine.live.array_checks import check_arrays
from moemesh.engine.live.drafter import LiveDrafter
from moemesh.engine.live.expert_mover import ExpertMover
from moemesh.engine.live.loans import DONATED, Loans
from moemesh.engine.live.module_update import StagedModule, UpdateFromModule
from moemesh.engine.live.staged_update import StagedUpdate, warm_up_writes
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.programs import weight_arrays
from moemesh.errors import AsleepError, CheckpointError, MoemeshError, one_line
from moemesh.model.decoder import Decoder
from moemesh.model.heads.head import DraftHead
from moemesh.model.weights import Weight
from moemesh.sharding.mesh import copied
from moemesh.sharding.placement import Placement

type Commit = Callable[[], None]  # applies a staged change
type OpenFiles = Checkpoint | OrbaxTree

logger = logging.getLogger(__name__)


class LiveWeights:
    """One process's weights, placement and adapters, and any drafter's weights.

    Only process 0 calls `stage` and `discard`, which send orders to the followers. `commit` and `move_experts` are
    called in every process, by `ModelRunner.execute`.
    """

    def __init__(
        self,
        model: Decoder,
        bindings: list[Binding],
        placement: Placement,
        compiler: Compiler,
        cluster: Cluster,
        access: Access,
        drafter: LiveDrafter | None = None,
    ) -> None:
        self.model = model
        self.drafter = drafter
        self.placement = placement
        self.arrays = weight_arrays(model)  # as the programs take them
        self.version = 0  # the number of updates so far
        self.adapter_pool = AdapterPool({}, {}, {})
        self.adapter_writer = AdapterWriter(model, compiler)
        self.cluster = cluster
        self._access = access
        self._bindings = bindings
        self._compiler = compiler
        self._programs = compiler.programs
        self._mover = ExpertMover(model, bindings, compiler)
        self._loans = Loans()
        self._mutex = threading.RLock()  # held while arrays are replaced, so that `lend` never sees half a change
        self._owned_version = -1  # the latest version whose experts were copied into the devices' own memory
        self._staged: Commit | None = None
        self._tickets = itertools.count()
        self._follower_thread = ThreadPoolExecutor(1, "moemesh-staging")

    def warm_up(self) -> None:
        """Compiles every program that a change may need."""
        self._mover.warm_up()
        self.adapter_writer.warm_up()
        warm_up_writes(self.model, self._bindings, self._compiler)
        if self.drafter is not None and isinstance(self.drafter.module, DraftHead):
            warm_up_writes(self.drafter.module, self.drafter.bindings, self._compiler)

    def check_arrays(self, on_host: Mapping[str, np.ndarray], on_devices: Mapping[str, jax.Array]) -> None:
        """Refuses JAX arrays whose values do not fit the model. Staging sees only their shapes and types."""
        head = self._head_among([*on_host, *on_devices])
        check_arrays(self.model, head, self._compiler, on_host, on_devices)

    def published_tensors(self) -> dict[str, Tensor]:
        """The weights' tensors, in the spelling of the checkpoint that was loaded."""
        return expected_tensors(self._bindings)

    def lend(self) -> list[jax.Array]:
        """Arrays for a user over the memory of `arrays`, which no later change alters. Any thread may call it.

        The list is empty while the weights are asleep, and once they are closed.
        """
        with self._mutex:
            if self.are_deleted:
                raise MoemeshError(DONATED)
            return [self._loans.lend(array) for array in self.arrays]

    def lend_head(self) -> SavedHead | None:
        """As `lend`, for the draft head if there is one. It raises while the weights are asleep."""
        with self._mutex:
            drafter = self.drafter
            if drafter is None or not isinstance(drafter.module, DraftHead):
                return None
            if not drafter.arrays:
                raise AsleepError("the engine is asleep with its draft head on the host; wake the weights first")
            return SavedHead(jax.tree.map(self._loans.lend, drafter.module), drafter.tensors, drafter.own_config)

    @property
    def are_deleted(self) -> bool:
        """Whether a user has destroyed arrays that the engine shares. `DONATED` explains it."""
        return any(array.is_deleted() for array in self.arrays)

    def stage(self, change: Change, on_devices: Mapping[str, jax.Array]) -> None:
        """Has every process prepare a change, and raises if any cannot.

        Process 0 opens the files before the others and checks them after, so all have read the same ones.
        """
        source = self._open(change, hub_commit=None)
        hub_commit = None
        if source is not None:
            source.files.warn_if_stale()
            hub_commit = source.files.commit

        ticket = next(self._tickets)
        self.cluster.send(StageChange(ticket, change, hub_commit))
        staged = self._stage(change, source, on_devices)

        replies = self.cluster.stage_replies(ticket)
        for process, reply in replies.items():
            if reply.error:
                raise CheckpointError(f"in process {process}, {reply.error}")
        if source is not None:
            source.files.check_unchanged()
            their_samples = [reply.samples for reply in replies.values()]
            check_same_copies([source.samples, *their_samples])
        self._staged = staged

    def stage_as_follower(self, order: StageChange) -> None:
        """Stages on another thread, so that this process goes on following the steps meanwhile."""
        self._follower_thread.submit(self._stage_and_reply, order)

    def commit(self) -> None:
        """Applies the staged change in this process. No step may be launched meanwhile."""
        assert self._staged is not None
        with self._mutex:
            self._staged()

    def discard(self) -> None:
        """Has every process free what its staged change holds."""
        self.cluster.send(DiscardChange())
        self._forget_staged()
        self._mover.end()

    def discard_as_follower(self) -> None:
        """Does in this process what `discard` does in process 0."""
        self._mover.end()
        self._follower_thread.submit(self._forget_staged)  # after any staging that is still under way there

    def move_experts(self, layers: list[int], rows: np.ndarray) -> jax.Array | None:
        """Gives these layers their rows of a new placement. The result is ready once the devices have done so."""
        table = self.placement.physical_to_logical.copy()
        done = None
        with self._mutex:
            try:
                self._unshare(self._mover.weights)
                for layer, row in zip(layers, rows, strict=True):
                    done = self._mover.move_layer(layer, table[layer], row, self.adapter_pool.factors)
                    table[layer] = row
            except Exception as error:
                self.cluster.fail(error)
                raise
            finally:
                self.placement = Placement(table)
                set_placement(self.model, self._programs.mesh, self.placement)
                self.arrays = weight_arrays(self.model)
        return done

    def close(self) -> None:
        """Lets go of every array on the devices."""
        self._follower_thread.shutdown(wait=False)
        self._mover.close()
        self.adapter_writer.close()
        self.arrays = []
        self.drafter = None
        self.adapter_pool = AdapterPool({}, {}, {})
        self._staged = None
        self._bindings = []
        del self.model

    def _unshare(self, weights: Iterable[Weight]) -> None:
        """Gives these weights memory of their own, where users may share theirs, so that a program can consume it.

        Staging does so first, where a lack of memory does no harm. A commit does so again, for those lent since.
        """
        for weight in weights:
            with self._mutex:
                array = weight.get_value()
                if array.is_deleted():
                    raise MoemeshError(DONATED)
                if self._loans.must_copy(array):
                    weight.set_value(copied(array))
                    self._list_arrays()

    def _list_arrays(self) -> None:
        self.arrays = weight_arrays(self.model)
        if self.drafter is not None:
            self.drafter.arrays = weight_arrays(self.drafter.module)

    def _head_among(self, tensors: Iterable[str]) -> DraftHead | None:
        return None if self.drafter is None else self.drafter.head_among(tensors)

    def _stage_and_reply(self, order: StageChange) -> None:
        samples = {}
        try:
            source = self._open(order.change, order.hub_commit)
            self._staged = self._stage(order.change, source, on_devices={})
            if source is not None:
                source.files.check_unchanged()
                samples = source.samples
        except Exception as error:
            logger.warning("A change failed here: %s", error, exc_info=not isinstance(error, MoemeshError))
            self.cluster.send(StageReply(order.ticket, error=one_line(error), samples={}))
        else:
            self.cluster.send(StageReply(order.ticket, error=None, samples=samples))

    def _forget_staged(self) -> None:
        self._staged = None

    def _open(self, change: Change, hub_commit: str | None) -> OpenFiles | None:
        """Opens the files that a change reads, if it reads any."""
        match change:
            case UpdateFromFiles(source):
                files = self._access.find(source, commit=hub_commit)
                update = open_update(files, self.model, self._access.hf_overrides)
                if self.drafter is not None and isinstance(update, Checkpoint):
                    self.drafter.warn_of_unread_heads(update)
                return update
            case LoadAdapter(_, source):
                files = self._access.find(source, [ADAPTER_CONFIG_FILE], hub_commit)
                return open_adapter(files)
            case UpdateFromArrays() | LoadAdapterArrays() | UnloadAdapter() | BeginRebalance():
                return None
            case _:
                assert_never(change)

    def _stage(self, change: Change, source: OpenFiles | None, on_devices: Mapping[str, jax.Array]) -> Commit:
        """Prepares a change in this process, from the files that `_open` gave for it."""
        match change:
            case UpdateFromFiles():
                assert source is not None
                tensors = source.restore() if isinstance(source, OrbaxTree) else source
                return self._stage_update(tensors, described={}, on_devices={})
            case UpdateFromModule():
                return self._stage_module(change.placement, on_devices)
            case UpdateFromArrays(on_host, described):
                types = {name: (array.dtype, array.shape) for name, array in described.items()}
                return self._stage_update(Arrays(on_host, types), described, on_devices)
            case LoadAdapter(name):
                assert isinstance(source, Checkpoint)
                adapter = read_adapter(source, self.model)
                staged = self.adapter_writer.stage_files(self.adapter_pool, name, adapter, self.placement)
                return partial(self._change_pool, staged)
            case LoadAdapterArrays():
                staged = self.adapter_writer.stage_arrays(self.adapter_pool, change, on_devices, self.placement)
                return partial(self._change_pool, staged)
            case UnloadAdapter(name):
                return partial(self._change_pool, self.adapter_writer.stage_unload(self.adapter_pool, name))
            case BeginRebalance():
                return self._stage_rebalance()
            case _:
                assert_never(change)

    def _stage_update(
        self, tensors: Checkpoint | Arrays, described: Mapping[str, ArrayType], on_devices: Mapping[str, jax.Array]
    ) -> Commit:
        head = self._head_among(tensors.tensors)
        try:
            update = StagedUpdate(self.model, self._compiler, self.placement, tensors, described, head)
        except RuntimeError:  # as JAX raises for a deleted array, whose values a partial update needs
            if self.are_deleted:
                raise MoemeshError(DONATED) from None
            raise
        drafter = self.drafter
        head_update = None
        written_in_place = update.written_in_place
        if drafter is not None and head is not None:
            head_update = StagedUpdate(head, self._compiler, drafter.placement, tensors, described)
            written_in_place += head_update.written_in_place
        self._unshare(written_in_place)

        def commit() -> None:
            self._unshare(written_in_place)
            self.arrays = []  # so that each old weight is freed before its successor is placed
            update.write(on_devices, self.placement)
            set_placement(self.model, self._programs.mesh, self.placement)  # a user may have donated the tables
            if drafter is not None and head_update is not None:
                drafter.arrays = []
                head_update.write(on_devices, drafter.placement)
            self._list_arrays()
            self.version += 1

        return commit

    def _stage_module(self, placement: Placement, stacks: Mapping[str, jax.Array]) -> Commit:
        placements = (placement, self.placement)
        update = StagedModule(self.model, self._bindings, self._compiler, self._loans, self._mover, stacks, placements)

        def commit() -> None:
            update.write()
            self.arrays = weight_arrays(self.model)
            self.version += 1

        return commit

    def _change_pool(self, change: PoolChange) -> None:
        self.adapter_pool = change(self.adapter_pool)

    def _stage_rebalance(self) -> Commit:
        self._unshare(self._mover.weights)
        has_adapters = bool(self.adapter_pool.factors)
        moves = self._mover.stage(has_adapters=has_adapters, is_owned=self._owned_version == self.version)

        def commit() -> None:
            self._mover.begin(moves)
            self._owned_version = self.version
            self.arrays = weight_arrays(self.model)

        return commit
