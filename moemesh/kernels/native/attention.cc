// The XLA FFI handler of paged attention; ../attention/api.py states what it computes.
#include "attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "attention_work.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moemesh {
namespace {

using Integers = ffi::BufferR1<ffi::S32>;

// The consecutive queries of one sequence, which end at its `length`.
struct Queries {
  int64_t first, count, length;
  const int32_t* pages;

  // The columns of the page table that they read.
  int64_t FirstPage(const QueryTile& tile) const { return FirstSeen(tile, length - count) / tile.page_size; }
  int64_t StopPage(const QueryTile& tile) const { return (length + tile.page_size - 1) / tile.page_size; }

  // Guessed tokens come as decodes of their own. Taken together, they read their context once.
  bool IsContinuedBy(const Queries& next, const QueryTile& tile) const {
    return next.first == first + count && next.length - next.count == length &&
           std::equal(pages + FirstPage(tile), pages + StopPage(tile), next.pages + FirstPage(tile));
  }
};

ffi::Error PagedAttention(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> queries, ffi::AnyBuffer cache,
                          ffi::BufferR0<ffi::S32> layer_index, Integers first_query, Integers query_counts,
                          Integers lengths, ffi::BufferR2<ffi::S32> page_table, ffi::BufferR2<ffi::F32> sinks,
                          ffi::ResultBufferR4<ffi::F32> results, ffi::ResultBufferR3<ffi::F32> log_sums,
                          int64_t value_start, int64_t window, bool avx512) {
  const bool is_fp8 = cache.element_type() == ffi::U8;
  if (cache.dimensions().size() != 5 || !(is_fp8 || cache.element_type() == ffi::BF16)) {
    return ffi::Error::InvalidArgument("the cache must have five axes, of bfloat16 or of E4M3's bits");
  }
  const int64_t tokens = queries.dimensions()[0], layer = *layer_index.typed_data();
  const int64_t pages = cache.dimensions()[1], table_width = page_table.dimensions()[1];
  QueryTile tile{};
  tile.kv_heads = queries.dimensions()[1], tile.heads = queries.dimensions()[2];
  tile.key_width = queries.dimensions()[3], tile.value_width = results->dimensions()[3];
  tile.page_size = cache.dimensions()[2], tile.entry_width = cache.dimensions()[4], tile.value_start = value_start;
  tile.window = window;
  tile.item_bytes = is_fp8 ? 1 : 2;
  const int64_t all_heads = tile.kv_heads * tile.heads;
  const bool has_sinks = sinks.element_count() > 0;
  if (has_sinks && (layer >= sinks.dimensions()[0] || sinks.dimensions()[1] != all_heads)) {
    return ffi::Error::InvalidArgument("the sinks have the wrong shape");
  }
  if (window < 1 || layer < 0 || layer >= cache.dimensions()[0] || cache.dimensions()[3] != tile.kv_heads ||
      std::max(tile.key_width, value_start + tile.value_width) > tile.entry_width) {
    return ffi::Error::InvalidArgument("wrong shape, or layer out of range");
  }

  tile.entries = static_cast<const uint8_t*>(cache.untyped_data()) +
                 layer * pages * tile.page_size * tile.kv_heads * tile.entry_width * tile.item_bytes;
  tile.sinks = has_sinks ? sinks.typed_data() + layer * all_heads : nullptr;

  std::vector<Queries> runs;
  for (size_t sequence = 0; sequence < lengths.element_count(); sequence++) {
    const Queries own{first_query.typed_data()[sequence], query_counts.typed_data()[sequence],
                      lengths.typed_data()[sequence], page_table.typed_data() + sequence * table_width};
    if (own.length == 0 || own.count == 0) continue;
    if (own.first < 0 || own.count < 0 || own.first + own.count > tokens || own.count > own.length ||
        own.StopPage(tile) > table_width ||
        std::any_of(own.pages + own.FirstPage(tile), own.pages + own.StopPage(tile),
                    [&](int32_t page) { return page < 0 || page >= pages; })) {
      return ffi::Error::InvalidArgument("a sequence's queries or pages are out of range");
    }
    if (!runs.empty() && runs.back().IsContinuedBy(own, tile)) {
      runs.back() = {runs.back().first, runs.back().count + own.count, own.length, own.pages};
    } else {
      runs.push_back(own);
    }
  }

  AttentionWork work(avx512 ? kAvx512Attender : kAvx2Attender, std::max<int64_t>(pool.num_threads(), 1));
  for (const Queries& run : runs) {
    tile.queries = queries.typed_data() + run.first * all_heads * tile.key_width;
    tile.results = results->typed_data() + run.first * all_heads * tile.value_width;
    tile.log_sums = log_sums->typed_data() + run.first * all_heads;
    tile.pages = run.pages;
    tile.first_position = run.length - run.count;
    tile.rows = run.count * tile.heads;
    work.Add(tile);
  }

  std::fill_n(results->typed_data(), results->element_count(), 0.0f);
  std::fill_n(log_sums->typed_data(), log_sums->element_count(), -INFINITY);
  work.Run(pool);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moemesh

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(moemesh_paged_attention, moemesh::PagedAttention,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("value_start")
                                  .Attr<int64_t>("window")
                                  .Attr<bool>("avx512"));

#pragma GCC visibility pop
