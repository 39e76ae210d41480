// AVX-512 BF16 multiplies 32 pairs of bfloat16 into 16 float32 sums in one instruction.
#include "matmul_avx512.h"

namespace moemesh {
namespace {

struct Avx512Bf16 : Avx512Sums {
  using Input = uint16_t;
  using Weight = uint16_t;
  using Operand = __m512i;
  static constexpr int kPhases = 1;

  static Operand LoadInput(const Input* x) { return _mm512_loadu_si512(x); }
  static Operand LoadWeights(const uint16_t* w, int) { return _mm512_loadu_si512(w); }
  static Sum MultiplyAdd(Operand x, Operand w, Sum sum) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w); }
};

struct Avx512Bf16Int8 : Avx512Bf16 {
  using Weight = int8_t;

  static Operand LoadWeights(const int8_t* w, int) { return Int8ToBfloat16(w); }
};

}  // namespace

const Multiplier kAvx512Bf16Multiplier{nullptr, Multiply<Avx512Bf16>, Multiply<Avx512Bf16Int8>, Decode<Avx512Decoder>,
                                       Avx512Bf16::kMaxRows};

}  // namespace moemesh
