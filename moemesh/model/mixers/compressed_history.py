"""The two ways in which a layer of compressed attention remembers the tokens beyond its window."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import write_entries
from moemesh.kernels.pooling import Grouping
from moemesh.kernels.sparse_attention import Choice, Index, ScoringPlan, Source, choose_pools, plan_scoring
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.cache import PAGE_SIZE, CacheBuffer, Capacity, paged_buffer, window_buffer
from moemesh.model.config import Config
from moemesh.model.layers import Linear, project
from moemesh.model.mixers.cache_format import in_cache_dtype
from moemesh.model.mixers.compressor import Compressor, CompressorPlan, EntryWeights
from moemesh.model.rope import Rope, Rotation
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis
from moemesh.type_aliases import PyTree

ONE_HEAD = Axis("one", 1)


class LayerInputs(NamedTuple):
    x: Array  # [tokens, hidden]
    query_latent: Array  # [tokens, q_lora_rank]
    rotation: Rotation  # for each token's own position


class History[Cache, Plan](nnx.Module, ABC):
    """Keeps an entry for each finished group of tokens, and says which of them each query sees."""

    compressor: Compressor

    def tokens_seen(self, context_length: int) -> int:
        """For how many tokens of a context one new token reads the entries."""
        return context_length

    @abstractmethod
    def cache_buffers(self, capacity: Capacity) -> PyTree:
        """Declares its cache: a `Cache` with a `CacheBuffer` in place of each array."""

    @abstractmethod
    def plan(self, batch: Batch) -> Plan:
        """Computes what all its layers share, once for each step."""

    @abstractmethod
    def __call__(
        self, inputs: LayerInputs, cache: Cache, plan: Plan, context: LayerContext
    ) -> tuple[list[Source], Cache]:
        """Adds the batch to the cache, and returns what its queries attend to."""


class IndexedCache[T](NamedTuple):
    rows: T  # the compressor's
    entries: T  # [layers, pages, groups in a page, 1, head_dim]
    index_keys: T  # [layers, pages, groups in a page, 1, index_head_dim]


class IndexedPlan(NamedTuple):
    compressor: CompressorPlan
    scoring: ScoringPlan | None


class IndexedHistory(History[IndexedCache[Array], IndexedPlan]):
    """Compressed sparse attention: the groups are short and overlap, and an indexer chooses the best of them.

    Every device of a tensor group runs all of it, so all choose alike.
    """

    def __init__(self, scope: Scope, config: Config, rope: Rope, ratio: int) -> None:
        if PAGE_SIZE % ratio:
            raise config.error(f"the ratio of compressed sparse attention must divide {PAGE_SIZE}, not be {ratio}")
        hidden = Axis("hidden", config.integer("hidden_size"))
        query_latent = Axis("query_latent", config.integer("q_lora_rank"))
        heads = Axis("index_heads", config.integer("index_n_heads"))
        self.index_heads = heads.size
        self.index_width = config.integer("index_head_dim")
        self.width = config.integer("head_dim")
        self.budget = config.integer("index_topk")  # entries that a query may see
        if self.index_width < 2 * len(rope.frequencies):
            raise config.error(
                f"cannot rotate {2 * len(rope.frequencies)} channels of index_head_dim={self.index_width}"
            )

        # The second spellings are those of transformers' modules, which adapters use.
        grouping = Grouping(ratio, series=2, page_size=PAGE_SIZE)
        entries = EntryWeights(scope / "compressor", config, grouping, self.width)
        keys = EntryWeights(scope / ("indexer.compressor", "compressor.indexer"), config, grouping, self.index_width)
        self.compressor = Compressor(scope, rope, grouping, [entries, keys])
        all_queries = Axis("index_queries", heads.size * self.index_width)
        self.wq_b = Linear(scope / ("indexer.wq_b", "compressor.indexer.q_b_proj"), all_queries, query_latent)
        weights_scope = scope / ("indexer", "compressor.indexer.scorer") / "weights_proj"
        self.weights_proj = Linear(weights_scope, heads, hidden, quantize=False)

        self.scope = scope
        self.rope = rope
        self.ratio = ratio

    def tokens_seen(self, context_length: int) -> int:
        return min(context_length, self.budget * self.ratio)

    def cache_buffers(self, capacity: Capacity) -> IndexedCache[CacheBuffer]:
        in_groups = replace(capacity, page_size=capacity.page_size // self.ratio)
        entries = in_cache_dtype(paged_buffer(self.scope, in_groups, ONE_HEAD, self.width), self.scope.target)
        index_keys = paged_buffer(self.scope, in_groups, ONE_HEAD, self.index_width)
        return IndexedCache(self.compressor.rows_buffer(capacity), entries, index_keys)

    def plan(self, batch: Batch) -> IndexedPlan:
        version = batch.kernel_version(self.scope.target.kernels.sparse_attention)
        scoring = plan_scoring(batch.sequences, self.index_heads, PAGE_SIZE, self.ratio, self.budget, version=version)
        return IndexedPlan(self.compressor.plan(batch), scoring)

    def __call__(
        self, inputs: LayerInputs, cache: IndexedCache[Array], plan: IndexedPlan, context: LayerContext
    ) -> tuple[list[Source], IndexedCache[Array]]:
        batch = context.batch
        *projected, head_weights = project(inputs.x, context, *self.compressor.projections, self.weights_proj)
        (new_entries, new_keys), rows = self.compressor(projected, cache.rows, plan.compressor, context)
        places = self.compressor.places(batch, entries_per_page=PAGE_SIZE // self.ratio)
        entries = write_entries(cache.entries, context.layer, places, new_entries)
        index_keys = write_entries(cache.index_keys, context.layer, places, new_keys)

        # The reference also scales the scores, which does not change their order.
        queries = self.wq_b(inputs.query_latent, context).reshape(*head_weights.shape, -1)  # [tokens, heads, width]
        index = Index(self.rope.rotate(queries, inputs.rotation), head_weights, index_keys)
        version = batch.kernel_version(self.scope.target.kernels.sparse_attention)
        choice = choose_pools(
            index, context.layer, batch.sequences, self.ratio, self.budget, plan.scoring, version=version
        )

        # That choice counts tokens. Here a group has one entry, and the unfinished group has none.
        choice = Choice(choice.places, choice.num_entries // self.ratio)
        return [Source(entries, context.layer, choice)], IndexedCache(rows, entries, index_keys)


class WholeCache[T](NamedTuple):
    rows: T  # the compressor's
    newest: T  # [layers, window_pages, 1, 1, head_dim]: the entry of the group that ends in the page
    older: T  # [layers / pages in a group, pages, 1, 1, head_dim]: one layer's entry of the group before the page's


class WholePlan(NamedTuple):
    compressor: CompressorPlan
    newest: Choice  # of each token's last finished group
    older_pages: Array  # int32 [pages in a group, sequences, groups]: the pages of the group after each
    older_counts: Array  # int32 [tokens]: each token's finished groups, but for the last


class WholeHistory(History[WholeCache[Array], WholePlan]):
    """Heavily compressed attention: a group is as long as several pages, and a query sees all finished groups.

    Room for an entry in every page would mostly stay empty. Nor can a group's own pages divide its entry among them,
    since all but the last may be shared with a sequence that goes on differently. So a new entry waits in a window
    page, and is then copied to a page of the *next* group, which has it in its past. The layers take turns among that
    group's pages, and so fill them all.
    """

    def __init__(self, scope: Scope, config: Config, rope: Rope, ratio: int) -> None:
        if ratio % PAGE_SIZE:
            raise config.error(
                f"the ratio of heavily compressed attention must be a multiple of {PAGE_SIZE}, not {ratio}"
            )
        self.width = config.integer("head_dim")
        grouping = Grouping(ratio, series=1, page_size=PAGE_SIZE)
        entries = EntryWeights(scope / "compressor", config, grouping, self.width)
        self.compressor = Compressor(scope, rope, grouping, [entries])

        self.scope = scope
        self.ratio = ratio
        self.pages_per_group = ratio // PAGE_SIZE

    def cache_buffers(self, capacity: Capacity) -> WholeCache[CacheBuffer]:
        one_entry = replace(capacity, page_size=1)
        first_of_each_turn = replace(self.scope, layers=self.scope.layers[:: self.pages_per_group])
        newest = in_cache_dtype(window_buffer(self.scope, one_entry, ONE_HEAD, self.width), self.scope.target)
        older = in_cache_dtype(paged_buffer(first_of_each_turn, one_entry, ONE_HEAD, self.width), self.scope.target)
        return WholeCache(self.compressor.rows_buffer(capacity), newest, older)

    def plan(self, batch: Batch) -> WholePlan:
        sequences = batch.sequences
        finished = jnp.where(batch.places < 0, 0, (batch.positions + 1) // self.ratio)  # [tokens]
        last_column = jnp.maximum(finished * self.pages_per_group - 1, 0)  # of the page in which the last one ended
        newest_page = batch.in_window().sequences.page_table[sequences.sequence_ids, last_column]  # [tokens]
        newest = Choice(newest_page[:, None], jnp.minimum(finished, 1))

        groups = max(sequences.page_table.shape[1] // self.pages_per_group - 1, 1)
        columns = jnp.arange(1, groups + 1) * self.pages_per_group + jnp.arange(self.pages_per_group)[:, None]
        older_pages = jnp.take(sequences.page_table, columns, axis=1, mode="clip").swapaxes(0, 1)
        return WholePlan(self.compressor.plan(batch), newest, older_pages, finished - newest.num_entries)

    def __call__(
        self, inputs: LayerInputs, cache: WholeCache[Array], plan: WholePlan, context: LayerContext
    ) -> tuple[list[Source], WholeCache[Array]]:
        batch = context.batch
        projected = project(inputs.x, context, *self.compressor.projections)
        (new_entries,), rows = self.compressor(projected, cache.rows, plan.compressor, context)
        places = self.compressor.places(batch.in_window(), entries_per_page=1)
        newest = write_entries(cache.newest, context.layer, places, new_entries)

        # The token that opens this layer's page of a group copies the entry of the group before.
        turn, own_page = jnp.divmod(context.layer, self.pages_per_group)
        copies = (batch.positions % self.ratio == own_page * PAGE_SIZE) & (plan.newest.num_entries > 0)  # [tokens]
        waiting = newest[context.layer, plan.newest.places[:, 0], 0]  # [tokens, 1, head_dim]
        older = write_entries(cache.older, turn, jnp.where(copies, batch.places // PAGE_SIZE, -1), waiting)

        older_choice = Choice(plan.older_pages[own_page, batch.sequences.sequence_ids], plan.older_counts)
        sources = [Source(newest, context.layer, plan.newest), Source(older, turn, older_choice)]
        return sources, WholeCache(rows, newest, older)
