// The matrix multiplication, written once over an instruction set `Isa`.
//
// A tile takes dot products of a few rows of x with four rows of w, vectorised along the depth. That reads w
// in the checkpoint's own order, so weights need no repacking and have one layout on every backend.
//
// A lane takes a pair of neighbouring weights in each step. AVX-512 BF16 adds both products in one instruction, the odd
// one first. The others do the same in two phases, in which a mask or a shift widens a weight where it lies.
//
// Each includer is compiled for other instructions. Nothing here may have external linkage or instantiate a
// standard template, or the linker could hand one file's code to a processor that cannot run it.
#pragma once
#include <immintrin.h>

#include "matmul.h"

namespace moemesh {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kQuarterAhead = 1024;  // as `kStreamAhead`, for each of `kQuarters`, and into the L1 cache
enum Phase { kOdd, kEven };
// An int8 is converted from the top byte of its lane, and so is this much too large.
constexpr float kTopByte = 1 << 24;

// Asks for one cache line of weights at a time, ahead of their use.
struct Prefetcher {
  const char* next;
  int64_t stride;
  void Advance() {
    _mm_prefetch(next, _MM_HINT_T1);
    next += stride;
  }
};

// Returns `ahead`, moved on. It is not inlined, so that its loop has all the registers.
template <class Isa, int kRows, Reading kReading, int kPrefetches>
__attribute__((noinline)) Prefetcher Tile(const Block& block, int64_t row, int64_t tile, Prefetcher ahead) {
  const int64_t depth = block.depth, x_stride = block.x_stride;
  const int64_t column = kReading == kQuarters ? tile : tile * kTileColumns;
  const int64_t spacing = kReading == kQuarters ? block.columns / kTileColumns : 1;
  const bool is_whole = kReading == kQuarters || column + kTileColumns <= block.columns;
  const int64_t columns = is_whole ? kTileColumns : block.columns - column;
  const auto* x = static_cast<const typename Isa::Input*>(block.x) + row * x_stride;
  const auto* weights = static_cast<const typename Isa::Weight*>(block.w);
  const auto row_of = [&](int c) { return weights + (column + (c < columns ? c * spacing : 0)) * depth; };
  const auto *w0 = row_of(0), *w1 = row_of(1), *w2 = row_of(2), *w3 = row_of(3);  // an array would stay in memory
  const auto w = [=](int c) __attribute__((always_inline)) { return c == 0 ? w0 : c == 1 ? w1 : c == 2 ? w2 : w3; };

  typename Isa::Sum sums[kRows][kTileColumns] = {};
  auto accumulate = [&](int64_t k, auto weights_of) __attribute__((always_inline)) {
#pragma GCC unroll 2
    for (int phase = 0; phase < Isa::kPhases; phase++) {
      if (kRows > 2) asm volatile("" ::: "memory");  // or weights would be kept for the next phase, and sums spilled
      const auto* first = x + k + phase * Isa::kStep / Isa::kPhases;
      const auto input = [&](int r) { return Isa::LoadInput(first + r * x_stride); };
      const auto weights = [&](int c) { return Isa::LoadWeights(weights_of(c), phase); };
      // The shorter side stays in registers, and each vector of the other is loaded once.
      if constexpr (kRows > kTileColumns) {
        const typename Isa::Operand held[kTileColumns] = {weights(0), weights(1), weights(2), weights(3)};
#pragma GCC unroll 8
        for (int r = 0; r < kRows; r++) {
          auto own = input(r);
          asm volatile("" : "+v"(own));  // or the compiler would load it again for each product
#pragma GCC unroll 4
          for (int c = 0; c < kTileColumns; c++) sums[r][c] = Isa::MultiplyAdd(own, held[c], sums[r][c]);
        }
      } else {
        typename Isa::Operand held[kRows];
#pragma GCC unroll 4
        for (int r = 0; r < kRows; r++) held[r] = input(r);
#pragma GCC unroll 4
        for (int c = 0; c < kTileColumns; c++) {
          const auto own = weights(c);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; r++) sums[r][c] = Isa::MultiplyAdd(held[r], own, sums[r][c]);
        }
      }
    }
  };

  int64_t k = 0;
  if constexpr (kReading == kQuarters) {
    constexpr int kLine = kCacheLine / sizeof(typename Isa::Weight);
    while (k + kLine <= depth) {
#pragma GCC unroll 4
      for (int c = 0; c < kTileColumns; c++) _mm_prefetch((const char*)(w(c) + k) + kQuarterAhead, _MM_HINT_T0);
#pragma GCC unroll 4
      for (int step = 0; step < kLine / Isa::kStep; step++, k += Isa::kStep) {
        accumulate(k, [&](int c) { return w(c) + k; });
      }
    }
  }
  for (; k + Isa::kStep <= depth; k += Isa::kStep) {
    for (int i = 0; i < kPrefetches; i++) ahead.Advance();
    accumulate(k, [&](int c) { return w(c) + k; });
  }
  if (const int64_t left = depth - k) {
    typename Isa::Weight ends[kTileColumns][Isa::kStep];
#pragma GCC unroll 4
    for (int c = 0; c < kTileColumns; c++) {
      for (int i = 0; i < Isa::kStep; i++) ends[c][i] = i < left ? w(c)[k + i] : 0;
    }
    accumulate(k, [&](int c) { return ends[c]; });
  }

  const __m128i wanted = _mm_cmpgt_epi32(_mm_set1_epi32(columns), _mm_setr_epi32(0, 1, 2, 3));
#pragma GCC unroll 8
  for (int r = 0; r < kRows; r++) {
    float* y = block.y + (row + r) * block.y_stride + column;
    const __m128 totals = Isa::Totals(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    if constexpr (kReading == kQuarters) {
      for (int c = 0; c < kTileColumns; c++) y[c * spacing] = totals[c];
    } else {
      is_whole ? _mm_storeu_ps(y, totals) : _mm_maskstore_ps(y, wanted, totals);
    }
  }
  return ahead;
}

// One pass over the block's weights, for `rows` rows of x.
template <class Isa, Reading kReading, int kPrefetches, int kRows = Isa::kMaxRows>
void Pass(const Block& block, int64_t row, int64_t rows, Prefetcher& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return Pass<Isa, kReading, kPrefetches, kRows - 1>(block, row, rows, ahead);
  }
  for (int64_t tile = 0; tile * kTileColumns < block.columns; tile++) {
    ahead = Tile<Isa, kRows, kReading, kPrefetches>(block, row, tile, ahead);
  }
}

template <class Isa>
void Multiply(const Block& block) {
  constexpr int64_t kBytesPerStep = Isa::kStep * kTileColumns * sizeof(typename Isa::Weight);
  constexpr int kLinesPerStep = (kBytesPerStep + kCacheLine - 1) / kCacheLine;
  const char* weights = reinterpret_cast<const char*>(block.w);
  const int64_t passes = (block.rows + Isa::kMaxRows - 1) / Isa::kMaxRows;
  // A single pass is bound by memory and fetches just ahead of itself. Several passes find this block
  // in the cache, and share out the fetching of the next one.
  const int64_t row_bytes = block.depth * sizeof(typename Isa::Weight), tile_bytes = kTileColumns * row_bytes;
  Prefetcher ahead{weights + (tile_bytes > kStreamAhead ? tile_bytes : kStreamAhead), kCacheLine};
  if (passes == 1 && block.reading == kQuarters && block.columns % kTileColumns == 0) {
    return Pass<Isa, kQuarters, 0>(block, 0, block.rows, ahead);
  }
  if (passes > 1) ahead.next = weights + block.columns * row_bytes;
  const bool sparse = passes >= kLinesPerStep;
  ahead.stride = kBytesPerStep / passes / (sparse ? 1 : kLinesPerStep);
  for (int64_t pass = 0; pass < passes; pass++) {
    const int64_t row = block.rows * pass / passes, rows = block.rows * (pass + 1) / passes - row;
    const auto run = sparse ? Pass<Isa, kNeighbours, 1> : Pass<Isa, kNeighbours, kLinesPerStep>;
    run(block, row, rows, ahead);
  }
}

// Writes the odd inputs of each step as floats, and then its even ones.
template <class Isa>
void Widen(const uint16_t* x, float* to, int64_t count) {
  for (int64_t k = 0; k < count; k += Isa::kStep) {
    Isa::StoreInput(to + k, Isa::LoadWeights(x + k, kOdd));
    Isa::StoreInput(to + k + Isa::kStep / 2, Isa::LoadWeights(x + k, kEven));
  }
}

// The sums of the eight lanes of a, b, c and d.
inline __m128 LaneTotals(__m256 a, __m256 b, __m256 c, __m256 d) {
  const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const __m256 halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

}  // namespace
}  // namespace moemesh
