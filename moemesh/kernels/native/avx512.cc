// AVX-512 BF16 multiplies 32 pairs of bfloat16 into 16 float32 sums in one instruction.
#include "attention_tiles.h"
#include "matmul_tiles.h"

namespace moemesh {
namespace {

struct Avx512 {
  using Input = uint16_t;
  using Weight = uint16_t;
  using Operand = __m512i;
  using Sum = __m512;
  static constexpr int kStep = 32;
  static constexpr int kMaxRows = 6;  // 24 sums, 6 inputs and 1 weight, of 32 registers
  static constexpr int kAttentionVectors = 4;

  static Operand LoadInput(const Input* x) { return _mm512_loadu_si512(x); }
  static Operand LoadWeights(const uint16_t* w) { return _mm512_loadu_si512(w); }
  static Operand LoadFirstWeights(const uint16_t* w, int64_t count) {
    return _mm512_maskz_loadu_epi16((1u << count) - 1, w);
  }
  static Sum MultiplyAdd(Operand x, Operand w, Sum sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w);
  }
  static __m256 Fold(Sum sum) { return _mm512_castps512_ps256(sum) + _mm512_extractf32x8_ps(sum, 1); }
  static __m128 Totals(Sum a, Sum b, Sum c, Sum d) { return LaneTotals(Fold(a), Fold(b), Fold(c), Fold(d)); }
};

}  // namespace

void MultiplyAvx512(const Block& block) { Multiply<Avx512>(block); }
void AttendAvx512(const QueryTile& tile, float* scratch) { Attend<Avx512>(tile, scratch); }

}  // namespace moemesh
