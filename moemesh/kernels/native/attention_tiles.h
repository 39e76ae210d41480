// Attention for many rows, written once over an instruction set `Isa`. See matmul_tiles.h on linkage.
//
// Each lane of a vector is one row of queries. The softmax then needs no sums across lanes, and both products
// have one form: a scalar from the cache times a vector of rows.
#pragma once
#include "attention_softmax.h"

namespace moemesh {
namespace {

// c[i] += the sum over k of a[i * a_i + k * a_k] * b[k]. `count` is rounded up to a multiple of 4 or 8.
template <int kVectors, class Floats>
inline void AddProducts(const float* a, int64_t a_i, int64_t a_k, const Floats* b, Floats* c, int64_t count,
                        int64_t depth) {
  constexpr int kHeight = kVectors == 1 ? 8 : 4;
  for (int64_t top = 0; top < count; top += kHeight, a += kHeight * a_i, c += kHeight * kVectors) {
    Floats sums[kHeight * kVectors];
#pragma GCC unroll 16
    for (int n = 0; n < kHeight * kVectors; n++) sums[n] = c[n];
    for (int64_t k = 0; k < depth; k++) {
#pragma GCC unroll 16
      for (int n = 0; n < kHeight * kVectors; n++) {
        sums[n] += a[n / kVectors * a_i + k * a_k] * b[k * kVectors + n % kVectors];
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < kHeight * kVectors; n++) c[n] = sums[n];
  }
}

template <class Isa>
inline void WidenFp8(const uint8_t* codes, int64_t count, float* __restrict to) {
  int64_t i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes) {
    const typename Isa::Floats widened = Isa::FromFp8(codes + i);
    __builtin_memcpy(to + i, &widened, sizeof(widened));
  }
  for (; i < count; i++) to[i] = _cvtsh_ss(static_cast<int8_t>(codes[i]) * 128 & kHalfMask);
}

inline void WidenBfloat16(const uint8_t* bytes, int64_t count, float* __restrict to) {
  const uint16_t* halves = reinterpret_cast<const uint16_t*>(bytes);
  for (int64_t i = 0; i < count; i++) to[i] = __builtin_bit_cast(float, uint32_t{halves[i]} << 16);
}

// Widens the entries of positions first, first + 1, ... to float32, and asks for the next block's.
template <class Isa>
inline void WidenEntries(const QueryTile& tile, int64_t first, int64_t count, int64_t length, float* to) {
  const uint8_t* entries[2 * kKeyBlock];
  const int64_t found = Least(2 * count, length - first);
  FindEntries(tile, first, found, entries);
  for (int64_t key = 0; key < count; key++, to += tile.entry_width) {
    if (tile.item_bytes == 1) {
      WidenFp8<Isa>(entries[key], tile.entry_width, to);
    } else {
      WidenBfloat16(entries[key], tile.entry_width, to);
    }
    if (count + key >= found) continue;
    for (int64_t i = 0; i < tile.entry_width * tile.item_bytes; i += 64) {
      _mm_prefetch(entries[count + key] + i, _MM_HINT_T1);
    }
  }
}

// The online softmax of `kVectors` vectors of rows.
template <class Isa, int kVectors>
struct RowVectors {
  using Floats = typename Isa::Floats;
  using Ints = decltype(Floats{} < Floats{});
  static constexpr int kLanes = Isa::kLanes, kWidth = kLanes * kVectors;

  const QueryTile& tile;
  Floats* queries;                                              // [key_width][rows]
  Floats* merged = queries + tile.key_width * kVectors;         // [value_width][rows]: the earlier segments' totals
  Floats* totals = merged + tile.value_width * kVectors;        // [value_width + 8][rows]
  Floats* scores = totals + (tile.value_width + 8) * kVectors;  // [keys][rows]
  float* entries = reinterpret_cast<float*>(scores + kKeyBlock * kVectors);  // [keys][entry_width]
  Ints earliest[kVectors] = {}, last[kVectors] = {};                         // the positions that each row sees
  Floats merged_peak[kVectors] = {}, merged_mass[kVectors];
  Floats peak[kVectors], mass[kVectors][kMassParts];

  void Start(int64_t first_row, int64_t rows) {
    for (Floats* vector = queries; vector < totals; vector++) *vector = Floats{};
    for (int v = 0; v < kVectors; v++) merged_mass[v] = Floats{} + 1;
    const float gain = GainOf(tile);
    for (int64_t lane = 0; lane < rows; lane++) {
      const float* query = tile.queries + HeadOf(tile, first_row + lane) * tile.key_width;
      float* column = reinterpret_cast<float*>(queries) + lane;
      for (int64_t i = 0; i < tile.key_width; i++) column[i * kWidth] = query[i] * gain;
      const int64_t position = tile.first_position + (first_row + lane) / tile.heads;
      earliest[lane / kLanes][lane % kLanes] = FirstSeen(tile, position);
      last[lane / kLanes][lane % kLanes] = position;
      merged_peak[lane / kLanes][lane % kLanes] = FirstPeak(tile, (first_row + lane) % tile.heads);
    }
  }

  void StartSegment() {
    for (Floats* vector = totals; vector < scores; vector++) *vector = Floats{};
    for (int v = 0; v < kVectors; v++) {
      peak[v] = Floats{} + kMasked;
      for (Floats& part : mass[v]) part = Floats{};
    }
  }

  // Adds `keys` positions of one block from `first` on, of a context of `length`.
  void AddBlock(int64_t first, int64_t keys, int64_t length) {
    WidenEntries<Isa>(tile, first, keys, length, entries);
    for (int64_t n = 0; n < kKeyBlock * kVectors; n++) scores[n] = Floats{};
    AddProducts<kVectors>(entries, tile.entry_width, 1, queries, scores, keys, tile.key_width);
    for (int v = 0; v < kVectors; v++) Weigh(v, first, keys);
    AddProducts<kVectors>(entries + tile.value_start, 1, tile.entry_width, scores, totals, tile.value_width, keys);
  }

  // Turns one vector's scores into weights, and fades its earlier sums.
  void Weigh(int v, int64_t first, int64_t keys) {
    Floats* own = scores + v;
    const Ints low = earliest[v], high = last[v];
    Floats new_peak = peak[v];
    for (int64_t key = 0; key < keys; key++) {
      Floats& score = own[key * kVectors];
      const int32_t position = first + key;
      score = (low <= position) & (position <= high) ? score : kMasked;
      new_peak = score > new_peak ? score : new_peak;
    }
    const Floats fade = Exp(peak[v] - new_peak);
    peak[v] = new_peak;
    for (Floats *total = totals + v, *end = total + tile.value_width * kVectors; total < end; total += kVectors) {
      *total *= fade;
    }
    for (int64_t start = 0; start < kMassParts; start++) {
      Floats added = {};
      for (int64_t key = start; key < keys; key += kMassParts) {
        added += own[key * kVectors] = Exp(own[key * kVectors] - new_peak);
      }
      Floats& part = mass[v][(first + start) % kMassParts];
      part = Isa::MultiplyAdd(part, fade, added);
    }
  }

  void MergeSegment() {
    for (int v = 0; v < kVectors; v++) {
      const Merger<Isa> merge(merged_peak[v], peak[v]);
      Floats whole_mass = {};
      for (Floats part : mass[v]) whole_mass += part;
      merged_peak[v] = merge.peak;
      merged_mass[v] = merge(merged_mass[v], whole_mass);
      for (int64_t n = v; n < tile.value_width * kVectors; n += kVectors) merged[n] = merge(merged[n], totals[n]);
    }
  }

  void Finish(int64_t first_row, int64_t rows) {
    const float gain = GainOf(tile);
    for (int64_t n = 0; n < tile.value_width * kVectors; n++) merged[n] = merged[n] / merged_mass[n % kVectors] * gain;
    for (int64_t lane = 0; lane < rows; lane++) {
      const int64_t head = HeadOf(tile, first_row + lane), v = lane / kLanes;
      tile.log_sums[head] = merged_peak[v][lane % kLanes] + __builtin_logf(merged_mass[v][lane % kLanes]);
      float* result = tile.results + head * tile.value_width;
      for (int64_t i = 0; i < tile.value_width; i++) result[i] = reinterpret_cast<float*>(merged)[i * kWidth + lane];
    }
  }
};

// A window only cuts a segment or a block short, so sums keep their order.
template <class Isa, int kVectors>
void AttendRows(const QueryTile& tile, int64_t first_row, int64_t rows, float* scratch) {
  RowVectors<Isa, kVectors> vectors{tile, reinterpret_cast<typename Isa::Floats*>(scratch)};
  vectors.Start(first_row, rows);
  const int64_t length = tile.first_position + (first_row + rows - 1) / tile.heads + 1;
  const auto end_of = [&](int64_t position, int64_t size) { return Least((position / size + 1) * size, length); };
  for (int64_t first = vectors.earliest[0][0]; first < length;) {
    vectors.StartSegment();
    for (const int64_t stop = end_of(first, kSegment); first < stop; first = end_of(first, kKeyBlock)) {
      vectors.AddBlock(first, end_of(first, kKeyBlock) - first, length);
    }
    vectors.MergeSegment();
  }
  vectors.Finish(first_row, rows);
}

template <class Isa>
void Attend(const QueryTile& tile, float* scratch) {
  constexpr int64_t kWide = Isa::kLanes * Isa::kRowVectors;
  for (int64_t done = 0, rows; done < tile.rows; done += rows) {
    const int64_t left = tile.rows - done, width = left > kWide / 2 ? kWide : Isa::kLanes;
    rows = Least(left, width);
    const auto attend = width == kWide ? AttendRows<Isa, Isa::kRowVectors> : AttendRows<Isa, 1>;
    attend(tile, tile.first_row + done, rows, scratch);
  }
}

}  // namespace
}  // namespace moemesh
