// Attention for a tile with too few rows to fill the lanes of attention_tiles.h, as most decodes are. Its lanes run
// across the keys for the scores, and along the value for the totals. See matmul_tiles.h on linkage.
//
// A few columns of a block's entries are first *staged* as 16-bit floats, transposed if they are keys. Both products
// then have one form, and widen as they load. With two rows and AVX-512, a line of E4M3 takes 20 vector instructions
// as a key and 16 as a value, which leaves memory to bound the speed.
#pragma once
#include "attention_softmax.h"

namespace moemesh {
namespace {

constexpr int64_t kStepsPerFetch = 8;  // of a product's depth

// Asks for the next block's entries a few lines at a time, in the order in which they lie in memory. They go to the
// second cache: a head's entries are a power of two apart, and would evict each other from the first.
class BlockPrefetcher {
 public:
  // Spreads `bytes` of each of `count` entries evenly over so many calls of `Advance`.
  void Start(const uint8_t* const* entries, int64_t count, int64_t bytes, int64_t calls) {
    count_ = done_ = due_ = 0;
    const int64_t whole = Least(bytes, kMaxPieces / kKeyBlock * kPiece), last = Most(whole - kPiece, 0);
    for (int64_t key = 0; key < count; key++) {
      for (int64_t offset = 0; offset < whole; offset += kPiece) pieces_[count_++] = entries[key] + Least(offset, last);
    }
    rate_ = (count_ << kFractionBits) / calls + 1;
  }

  void Advance() {
    due_ += rate_;
    for (const int64_t stop = Least(due_ >> kFractionBits, count_); done_ < stop; done_++) {
      for (int64_t offset = 0; offset < kPiece; offset += 64) _mm_prefetch(pieces_[done_] + offset, _MM_HINT_T1);
    }
  }

 private:
  static constexpr int64_t kPiece = 256, kMaxPieces = 8 * kKeyBlock, kFractionBits = 16;
  int64_t count_, done_, due_, rate_;  // in pieces; the last two with a fraction
  const uint8_t* pieces_[kMaxPieces];
};

// Transposes eight vectors of 16-bit words, within each 16 bytes.
template <class Isa>
inline void TransposeEights(typename Isa::Words* words) {
  typename Isa::Words pairs[8], quads[8];
  for (int n = 0; n < 8; n += 2) Isa::Interleave16(words[n], words[n + 1], pairs + n);
  for (int n = 0; n < 4; n++) Isa::Interleave32(pairs[n / 2 * 4 + n % 2], pairs[n / 2 * 4 + n % 2 + 2], quads + 2 * n);
  for (int n = 0; n < 4; n++) Isa::Interleave64(quads[n], quads[n + 4], words + 2 * n);
}

template <class Isa, bool kIsFp8>
class SegmentSoftmax {
  using Floats = typename Isa::Floats;
  using Ints = decltype(Floats{} < Floats{});
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kColumns = 4 * kLanes;  // that a product computes at once
  static constexpr int kItemBytes = kIsFp8 ? 1 : 2;
  static constexpr int kChannels = sizeof(Words) / kItemBytes;  // of the keys, that are staged at once

  struct Row {
    Floats weights[kKeyBlock / kLanes];  // the block's scores, and then its weights
    Floats mass[kMassParts / kLanes];
    const float* query;
    float* totals;           // [value_width], in the order of `StageValues`
    int64_t earliest, last;  // the positions that it sees
    float peak;
  };

 public:
  SegmentSoftmax(const QueryTile& tile, float* sums) : tile_(tile) {
    for (int64_t i = 0; i < SumsSize(tile); i++) sums[i] = 0;
    for (int64_t n = 0; n < tile.span * tile.rows; n++) {
      Row& row = rows_[n];
      row.query = tile.queries + Head(tile, n) * tile.key_width;
      row.totals = sums + n * RowSumsSize(tile);
      row.last = PositionOf(tile, n % tile.rows);
      row.earliest = FirstSeen(tile, row.last);
      row.peak = kMasked;
      for (Floats& parts : row.mass) parts = Floats{};
    }
  }

  void Attend(int64_t segment) {
    const int64_t start = (FirstSegment(tile_) + segment) * kSegment, length = rows_[tile_.rows - 1].last + 1;
    const int64_t stop = Least(start + kSegment, length), entry_bytes = tile_.entry_width * kItemBytes;
    const int64_t fetches = FetchesInBlock();
    const uint8_t* entries[2 * kKeyBlock];  // this block's and the next's, which is usually this thread's too
    for (int64_t first = Most(start, rows_[0].earliest / kKeyBlock * kKeyBlock); first < stop; first += kKeyBlock) {
      const int64_t low = Most(rows_[0].earliest - first, 0), found = Least(length - first, 2 * kKeyBlock);
      const int64_t high = Least(found, kKeyBlock);
      FindEntries(tile_, first + low, found - low, entries + low);
      // Keys that no row sees may not be there, so others stand in for them.
      for (int64_t key = 0; key < low; key++) entries[key] = entries[low];
      for (int64_t key = high; key < kKeyBlock; key++) entries[key] = entries[low];
      ahead_.Start(entries + high, found - high, tile_.span * entry_bytes, fetches);

      for (int64_t kv_head = 0; kv_head < tile_.span; kv_head++) {
        Row* rows = rows_ + kv_head * tile_.rows;
        Score(rows, entries, kv_head * entry_bytes);
        for (int64_t r = 0; r < tile_.rows; r++) Weigh(rows[r], first);
        AddValues(rows, entries, kv_head * entry_bytes + tile_.value_start * kItemBytes, low, high);
      }
    }

    for (int64_t n = 0; n < tile_.span * tile_.rows; n++) {
      float mass = 0;
      for (int part = 0; part < kMassParts; part++) mass += rows_[n].mass[part / kLanes][part % kLanes];
      rows_[n].totals[tile_.value_width] = rows_[n].peak;
      rows_[n].totals[tile_.value_width + 1] = mass;
    }
  }

  static void Merge(const QueryTile& tile, float* sums) {
    const int64_t width = tile.value_width, segments = SegmentCount(tile), stride = SumsSize(tile);
    for (int64_t n = 0; n < tile.span * tile.rows; n++, sums += RowSumsSize(tile)) {
      Floats peak = Floats{} + FirstPeak(tile, Head(tile, n) % (tile.kv_heads * tile.heads)), mass = Floats{} + 1;
      Floats* merged = reinterpret_cast<Floats*>(sums);
      for (int64_t segment = 0; segment < segments; segment++) {
        const float* own = sums + segment * stride;
        const Merger<Isa> merge(peak, Floats{} + own[width]);
        peak = merge.peak;
        mass = merge(mass, Floats{} + own[width + 1]);
        for (int64_t v = 0; v < width / kLanes; v++) {
          merged[v] = merge(segment ? merged[v] : Floats{}, reinterpret_cast<const Floats*>(own)[v]);
        }
      }

      tile.log_sums[Head(tile, n)] = peak[0] + __builtin_logf(mass[0]);
      for (int64_t v = 0; v < width / kLanes; v++) merged[v] = merged[v] / mass * GainOf(tile);
      float* result = tile.results + Head(tile, n) * width;
      for (int64_t left = 0; left < width; left += kColumns) {
        for (int i = 0; i < kColumns; i++) result[left + i] = sums[left + (kIsFp8 ? i % 2 * kColumns / 2 + i / 2 : i)];
      }
    }
  }

 private:
  // How many heads lie between the tile's `queries` and those of row `n`, which counts over all its KV heads.
  static int64_t Head(const QueryTile& tile, int64_t n) {
    return HeadOf(tile, tile.first_row + n % tile.rows) + n / tile.rows * tile.heads;
  }

  // How often a whole block calls `Advance`.
  int64_t FetchesInBlock() const {
    const int64_t steps = (tile_.key_width + tile_.value_width) * kKeyBlock / kColumns;
    const int64_t passes = tile_.rows / Isa::kRowsAtOnce + __builtin_popcount(tile_.rows % Isa::kRowsAtOnce);
    return tile_.span * (passes * steps / kStepsPerFetch + tile_.key_width / kChannels * kKeyBlock / kLanes);
  }

  // Stages `kChannels` channels of `kColumns` keys, as [channel in its half][keys / kLanes][half][kLanes].
  void StageKeys(const uint8_t* const* entries, int64_t offset) {
    for (int group = 0; group < 4; group++, entries += kLanes) {
      ahead_.Advance();
      Words words[kLanes];
      for (int key = 0; key < kLanes; key++) words[key] = Isa::Load(entries[key] + offset);
      for (int key = 0; key < kLanes; key += 8) TransposeEights<Isa>(words + key);
      Isa::JoinEights(words);
      for (int n = 0; n < kLanes; n++) {
        if constexpr (kIsFp8) {
          stage_[8 * n + group] = Isa::EvensToHalves(words[n]);
          stage_[8 * n + 4 + group] = Isa::OddsToHalves(words[n]);
        } else {
          stage_[4 * n + group] = words[n];
        }
      }
    }
  }

  // Stages `kColumns` channels of each value. Of E4M3, the even ones come first.
  void StageValues(const uint8_t* const* entries, int64_t offset, int64_t keys) {
#pragma GCC unroll 4
    for (int64_t key = 0; key < keys; key++) {
      const uint8_t* value = entries[key] + offset;
      const Words words = Isa::Load(value);
      stage_[2 * key] = kIsFp8 ? Isa::EvensToHalves(words) : words;
      stage_[2 * key + 1] = kIsFp8 ? Isa::OddsToHalves(words) : Isa::Load(value + sizeof(Words));
    }
  }

  // sums(row)[v] += the sum over k of factors(row)[k] * staged[k][v], whose four vectors are `kStride` words apart.
  template <int kRows, int kStride, class Factors, class Sums>
  void AddProducts(Row* rows, int64_t count, Factors factors, const uint16_t* staged, int64_t depth, Sums sums) {
    for (; count >= kRows; count -= kRows, rows += kRows) {
      Floats own[kRows][4];
      const float* own_factors[kRows];
      for (int r = 0; r < kRows; r++) {
        own_factors[r] = factors(rows[r]);
        for (int v = 0; v < 4; v++) own[r][v] = sums(rows[r])[v];
      }
      const auto add = [&](int64_t k) __attribute__((always_inline)) {
        for (int v = 0; v < 4; v++) {
          const uint16_t* words = staged + (4 * k + v) * kStride;
          const Floats widened = kIsFp8 ? Isa::FromHalves(words) : Isa::FromBfloat16(words);
          for (int r = 0; r < kRows; r++) {
            own[r][v] = Isa::MultiplyAdd(Isa::Broadcast(own_factors[r][k]), widened, own[r][v]);
          }
        }
      };
      int64_t k = 0;
      for (; k + kStepsPerFetch <= depth; k += kStepsPerFetch) {
        ahead_.Advance();
#pragma GCC unroll 8
        for (int step = 0; step < kStepsPerFetch; step++) add(k + step);
      }
      for (; k < depth; k++) add(k);
      for (int r = 0; r < kRows; r++) {
        for (int v = 0; v < 4; v++) sums(rows[r])[v] = own[r][v];
      }
    }
    if constexpr (kRows > 1) AddProducts<kRows / 2, kStride>(rows, count, factors, staged, depth, sums);
  }

  // Scores a block for the rows of one KV head, whose keys start `offset` bytes into the entries.
  void Score(Row* rows, const uint8_t* const* entries, int64_t offset) {
    for (int64_t r = 0; r < tile_.rows; r++) {
      for (Floats& scores : rows[r].weights) scores = Floats{};
    }
    for (int64_t key = 0; key < kKeyBlock; key += kColumns) {
      for (int64_t channel = 0; channel < tile_.key_width; channel += kChannels) {
        StageKeys(entries + key, offset + channel * kItemBytes);
        for (int half = 0; half < 2; half++) {
          const auto query = [=](Row& row) { return row.query + channel + half * kChannels / 2; };
          const auto scores = [=](Row& row) { return row.weights + key / kLanes; };
          const uint16_t* staged = reinterpret_cast<const uint16_t*>(stage_) + half * kLanes;
          AddProducts<Isa::kRowsAtOnce, 2 * kLanes>(rows, tile_.rows, query, staged, kChannels / 2, scores);
        }
      }
    }
  }

  // Turns the scores of the block that starts at position `first` into weights, and fades the row's earlier sums.
  void Weigh(Row& row, int64_t first) {
    const int32_t low = row.earliest - first, high = row.last - first;
    Ints keys;
    for (int lane = 0; lane < kLanes; lane++) keys[lane] = lane;
    Floats peaks = Isa::Broadcast(row.peak);
    for (Floats& scores : row.weights) {
      if constexpr (kIsFp8) scores *= GainOf(tile_);
      if (low > 0 || high < kKeyBlock - 1) scores = (low <= keys) & (keys <= high) ? scores : kMasked;
      peaks = scores > peaks ? scores : peaks;
      keys += kLanes;
    }
    const Floats peak = Isa::Broadcast(Isa::Largest(peaks)), fade = Exp(row.peak - peak);
    row.peak = peak[0];

    Floats added[kMassParts / kLanes] = {};
    for (int v = 0; v < kKeyBlock / kLanes; v++) {
      added[v % (kMassParts / kLanes)] += row.weights[v] = Exp(row.weights[v] - peak);
    }
    for (int v = 0; v < kMassParts / kLanes; v++) row.mass[v] = Isa::MultiplyAdd(row.mass[v], fade, added[v]);
    Floats* totals = reinterpret_cast<Floats*>(row.totals);
    for (int64_t v = 0, count = tile_.value_width / kLanes; v < count; v++) totals[v] *= fade;
  }

  // Adds the values of the block's keys from `low` to `high`, which start `offset` bytes into the entries.
  void AddValues(Row* rows, const uint8_t* const* entries, int64_t offset, int64_t low, int64_t high) {
    for (int64_t column = 0; column < tile_.value_width; column += kColumns) {
      StageValues(entries + low, offset + column * kItemBytes, high - low);
      const auto weights = [=](Row& row) { return reinterpret_cast<const float*>(row.weights) + low; };
      const auto totals = [=](Row& row) { return reinterpret_cast<Floats*>(row.totals + column); };
      const uint16_t* staged = reinterpret_cast<const uint16_t*>(stage_);
      AddProducts<Isa::kRowsAtOnce, kLanes>(rows, tile_.rows, weights, staged, high - low, totals);
    }
  }

  const QueryTile& tile_;
  BlockPrefetcher ahead_;
  Words stage_[2 * kKeyBlock];
  Row rows_[kMaxTileRows];
};

template <class Isa>
void AttendSegment(const QueryTile& tile, int64_t segment, float* sums) {
  if (tile.item_bytes == 1) return SegmentSoftmax<Isa, true>(tile, sums).Attend(segment);
  SegmentSoftmax<Isa, false>(tile, sums).Attend(segment);
}

template <class Isa>
void MergeSegments(const QueryTile& tile, float* sums) {
  (tile.item_bytes == 1 ? SegmentSoftmax<Isa, true>::Merge : SegmentSoftmax<Isa, false>::Merge)(tile, sums);
}

}  // namespace
}  // namespace moemesh
