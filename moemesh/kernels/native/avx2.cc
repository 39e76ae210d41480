// AVX2 has no bfloat16 arithmetic: weights are widened to float32 as they are loaded.
#include "attention_tiles.h"
#include "matmul_tiles.h"

namespace moemesh {
namespace {

struct Avx2 {
  using Input = float;
  using Weight = uint16_t;
  using Operand = __m256;
  using Sum = __m256;
  static constexpr int kStep = 8;
  static constexpr int kMaxRows = 3;  // 12 sums, 3 inputs and 1 weight fill the 16 registers
  static constexpr int kAttentionVectors = 2;

  static Operand LoadInput(const Input* x) { return _mm256_loadu_ps(x); }
  static Operand LoadWeights(const uint16_t* w) {
    const __m256i halves = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(w)));
    return _mm256_castsi256_ps(_mm256_slli_epi32(halves, 16));
  }
  static Operand LoadFirstWeights(const uint16_t* w, int64_t count) {
    uint16_t padded[kStep];
    for (int i = 0; i < kStep; i++) padded[i] = i < count ? w[i] : 0;
    return LoadWeights(padded);
  }
  static Sum MultiplyAdd(Operand x, Operand w, Sum sum) { return _mm256_fmadd_ps(x, w, sum); }
  static __m128 Totals(Sum a, Sum b, Sum c, Sum d) { return LaneTotals(a, b, c, d); }
};

struct Avx2Int8 : Avx2 {
  using Weight = int8_t;

  static Operand LoadWeights(const int8_t* w) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(w))));
  }
  static Operand LoadFirstWeights(const int8_t* w, int64_t) { return LoadWeights(w); }  // its rows have no ragged end
};

}  // namespace

void MultiplyInt8Avx2(const Block& block) { Multiply<Avx2Int8>(block); }
void MultiplyAvx2(const Block& block) { Multiply<Avx2>(block); }
void AttendAvx2(const QueryTile& tile, float* scratch) { Attend<Avx2>(tile, scratch); }

}  // namespace moemesh
