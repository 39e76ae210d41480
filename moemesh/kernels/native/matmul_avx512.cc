// AVX-512 without bfloat16 arithmetic: weights are widened to float32 as they are loaded.
#include "matmul_avx512.h"

namespace moemesh {
namespace {

struct Avx512 : Avx512Sums {
  using Input = float;
  using Weight = uint16_t;
  using Operand = __m512;
  static constexpr int kPhases = 2;

  static Operand LoadInput(const Input* x) { return _mm512_loadu_ps(x); }
  static void StoreInput(Input* to, Operand x) { _mm512_storeu_ps(to, x); }
  static Operand LoadWeights(const uint16_t* w, int phase) {
    const __v16su pairs = (__v16su)_mm512_loadu_si512(w);
    return (__m512)(phase == kOdd ? pairs & 0xFFFF0000 : pairs << 16);
  }
  static Sum MultiplyAdd(Operand x, Operand w, Sum sum) { return _mm512_fmadd_ps(x, w, sum); }
};

struct Avx512Int8 : Avx512 {
  using Weight = int8_t;

  static Operand LoadWeights(const int8_t* w, int phase) {
    const __m512i pairs = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)w));
    const __m512i odd_to_top = _mm512_set4_epi32(0x0D808080, 0x09808080, 0x05808080, 0x01808080);  // 0x80 is a zero
    return _mm512_cvtepi32_ps(phase == kOdd ? _mm512_shuffle_epi8(pairs, odd_to_top) : _mm512_slli_epi32(pairs, 24));
  }
  static __m128 Totals(Sum a, Sum b, Sum c, Sum d) { return Avx512::Totals(a, b, c, d) / kTopByte; }
};

}  // namespace

const Multiplier kAvx512Multiplier{Widen<Avx512>, Multiply<Avx512>, Multiply<Avx512Int8>, Decode<Avx512Decoder>,
                                   Avx512::kMaxRows};

}  // namespace moemesh
