// What the two kernels of attention share. See matmul_tiles.h on linkage.
#pragma once
#include <immintrin.h>

#include "attention.h"
#include "exp.h"

namespace moemesh {
namespace {

constexpr float kMasked = -1e30f;

// E4M3's bits, extended by their sign, shifted by 7 and masked, are a float16 that is 256 times too small. Subnormal
// numbers too. The kernels compute with those, and multiply scores and results by the gain.
constexpr int16_t kHalfMask = static_cast<int16_t>(0xBF80);
inline float GainOf(const QueryTile& tile) { return tile.item_bytes == 1 ? 256 : 1; }

inline int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t Most(int64_t a, int64_t b) { return a > b ? a : b; }

// Finds the entries of `count` positions from `first` on.
inline void FindEntries(const QueryTile& tile, int64_t first, int64_t count, const uint8_t** entries) {
  const int64_t stride = tile.kv_heads * tile.entry_width * tile.item_bytes;
  const int32_t* page = tile.pages + first / tile.page_size;
  for (int64_t n = 0, offset = first % tile.page_size; n < count; n++) {
    entries[n] = tile.entries + (*page * tile.page_size + offset) * stride;
    if (++offset == tile.page_size) page++, offset = 0;
  }
}

// How many heads lie between the tile's `queries` and a row's.
inline int64_t HeadOf(const QueryTile& tile, int64_t row) {
  return row / tile.heads * tile.kv_heads * tile.heads + row % tile.heads;
}

// The highest score of a head that has seen no key: that of its sink. `head` counts from the tile's first.
// Its mass starts as a sink's. Whatever is summed under a peak of kMasked fades to nothing at the first real score.
inline float FirstPeak(const QueryTile& tile, int64_t head) {
  return tile.sinks && tile.sinks[head] > kMasked ? tile.sinks[head] : kMasked;
}

// Adds a segment's sums to those of the earlier segments.
template <class Isa>
struct Merger {
  using Floats = typename Isa::Floats;
  Floats peak, fade, weight;

  Merger(Floats earlier_peak, Floats own_peak)
      : peak(own_peak > earlier_peak ? own_peak : earlier_peak),
        fade(Exp(earlier_peak - peak)),
        weight(Exp(own_peak - peak)) {}
  Floats operator()(Floats earlier, Floats own) const { return Isa::MultiplyAdd(own, weight, earlier * fade); }
};

}  // namespace
}  // namespace moemesh
