// What the FFI handler (attention.cc) asks of each instruction set.
//
// Two kernels attend: attention_tiles.h for many rows, and attention_segments.h for the few of a decode. A token's
// result has the same bits in both, so it depends neither on its batch nor on the threads. For that, both sum alike:
//
// - A score adds its channels in order, and a total its keys.
// - The online softmax takes a block of keys at a time. It sums their weights in `kMassParts` parts, by position.
// - Each segment of positions has a softmax of its own, and these are merged in order. So threads can share a context.
#pragma once
#include <cstdint>

namespace moemesh {

constexpr int64_t kKeyBlock = 64;
constexpr int64_t kMassParts = 16;
constexpr int64_t kSegment = 256;
constexpr int64_t kMaxTileRows = 64;

// Some rows of one sequence against one KV head. Row r is head r % heads of the sequence's query r / heads.
struct QueryTile {
  const float* queries;    // of the sequence's first query, at this KV head
  float* results;          // likewise
  float* log_sums;         // likewise: the log-sum-exp of each head's scores
  const float* sinks;      // of this KV head's first head, or null
  const uint8_t* entries;  // the first entry of the layer's page 0, at this KV head
  const int32_t* pages;
  int64_t first_row, rows, first_position;
  int64_t span;  // `attend_segment` takes the same rows of this many KV heads, whose entries are neighbours
  int64_t kv_heads, heads, page_size;
  int64_t window;  // the positions that a query sees, its own included
  int64_t key_width, entry_width, value_start, value_width;
  int64_t item_bytes;  // of a channel of an entry: 2 for bfloat16, and 1 for E4M3
};

// The floats of scratch memory that `attend` needs.
static inline int64_t ScratchSize(const QueryTile& tile) {
  return (tile.key_width + 2 * tile.value_width + 8 + kKeyBlock) * kMaxTileRows + kKeyBlock * tile.entry_width + 8;
}

// The floats in which `attend_segment` leaves one row's totals, peak and mass; and those of all its rows.
static inline int64_t RowSumsSize(const QueryTile& tile) { return tile.value_width + 16; }
static inline int64_t SumsSize(const QueryTile& tile) { return tile.span * tile.rows * RowSumsSize(tile); }

// The first position that a query at `position` sees.
static inline int64_t FirstSeen(const QueryTile& tile, int64_t position) {
  return position < tile.window ? 0 : position - tile.window + 1;
}

// The position of a row, counted from the tile's first.
static inline int64_t PositionOf(const QueryTile& tile, int64_t row) {
  return tile.first_position + (tile.first_row + row) / tile.heads;
}

static inline int64_t FirstSegment(const QueryTile& tile) { return FirstSeen(tile, PositionOf(tile, 0)) / kSegment; }
static inline int64_t SegmentCount(const QueryTile& tile) {
  return PositionOf(tile, tile.rows - 1) / kSegment + 1 - FirstSegment(tile);
}

// Segments count from the tile's first. `scratch` and `sums` must be aligned to 64 bytes.
struct Attender {
  int64_t lanes;
  void (*attend)(const QueryTile&, float* scratch);
  void (*attend_segment)(const QueryTile&, int64_t segment, float* sums);
  void (*merge_segments)(const QueryTile&, float* sums);  // those of all segments in turn, which it overwrites
};

extern const Attender kAvx2Attender;
extern const Attender kAvx512Attender;

// Whether `attend_segment` can take the tile's entries: it reads whole vectors of them.
static inline bool HasWholeVectors(const QueryTile& tile, const Attender& attender) {
  const int64_t columns = 4 * attender.lanes;
  return tile.key_width * tile.item_bytes % columns == 0 && tile.value_width % columns == 0;
}

}  // namespace moemesh
