// AVX2 has no bfloat16 arithmetic: weights are widened to float32 as they are loaded.
#include "matmul_tiles.h"
#include "packed_rows.h"

namespace moemesh {
namespace {

struct Avx2 {
  using Input = float;
  using Weight = uint16_t;
  using Operand = __m256;
  using Sum = __m256;
  static constexpr int kStep = 16;
  static constexpr int kPhases = 2;
  static constexpr int kMaxRows = 3;  // 12 sums, 3 inputs and 1 weight fill the 16 registers

  static Operand LoadInput(const Input* x) { return _mm256_loadu_ps(x); }
  static void StoreInput(Input* to, Operand x) { _mm256_storeu_ps(to, x); }
  static Operand LoadWeights(const uint16_t* w, int phase) {
    const __v8su pairs = (__v8su)_mm256_loadu_si256((const __m256i*)w);
    return (__m256)(phase == kOdd ? pairs & 0xFFFF0000 : pairs << 16);
  }
  static Sum MultiplyAdd(Operand x, Operand w, Sum sum) { return _mm256_fmadd_ps(x, w, sum); }
  static __m128 Totals(Sum a, Sum b, Sum c, Sum d) { return LaneTotals(a, b, c, d); }
};

struct Avx2Int8 : Avx2 {
  using Weight = int8_t;

  static Operand LoadWeights(const int8_t* w, int phase) {
    const __v8su sources = __v8su{0, 2, 4, 6, 8, 10, 12, 14} + (phase == kOdd);
    const __m256i to_top = (__m256i)(sources << 24 | 0x808080);  // 0x80 asks for a zero
    const __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)w));
    return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, to_top));
  }
  static __m128 Totals(Sum a, Sum b, Sum c, Sum d) { return LaneTotals(a, b, c, d) / kTopByte; }
};

// Two vectors stand for one of AVX-512, so that the sums have the same bits.
template <class Half>
struct Doubled {
  using Input = float;
  using Weight = typename Half::Weight;
  struct Operand {
    __m256 low, high;
  };
  using Sum = Operand;
  static constexpr int kStep = 2 * Half::kStep;
  static constexpr int kPhases = 2;
  static constexpr int kMaxRows = 1;

  static Operand LoadInput(const Input* x) { return {Half::LoadInput(x), Half::LoadInput(x + 8)}; }
  static void StoreInput(Input* to, Operand x) {
    Half::StoreInput(to, x.low);
    Half::StoreInput(to + 8, x.high);
  }
  static Operand LoadWeights(const Weight* w, int phase) {
    return {Half::LoadWeights(w, phase), Half::LoadWeights(w + Half::kStep, phase)};
  }
  static Sum MultiplyAdd(Operand x, Operand w, Sum sum) {
    return {Half::MultiplyAdd(x.low, w.low, sum.low), Half::MultiplyAdd(x.high, w.high, sum.high)};
  }
  static __m128 Totals(Sum a, Sum b, Sum c, Sum d) {
    return Half::Totals(a.low + a.high, b.low + b.high, c.low + c.high, d.low + d.high);
  }
};

struct Avx2Decoder {
  struct Table {
    __m256i low_bytes, high_bytes;
  };

  // Sixteen floats, rounded to nearest even.
  static __m256i ToBfloat16(__m256 low, __m256 high) {
    const auto round = [](__m256 x) {
      const __v8su bits = (__v8su)x;
      return (__m256i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    };
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(round(low), round(high)), 0xD8);
  }
  static void Store(uint16_t* to, __m256i weights) { _mm256_storeu_si256((__m256i*)to, weights); }

  static void DecodeInt8(const uint8_t* codes, uint16_t* to) {
    const auto eight = [&](int at) {
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(codes + at))));
    };
    for (int i = 0; i < 32; i += 16) Store(to + i, ToBfloat16(eight(i), eight(i + 8)));
  }
  static void DecodeFp8(float gain, const uint8_t* codes, uint16_t* to) {
    for (int i = 0; i < 32; i += 16) {
      const __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)(codes + i)));
      const __m256i halves = _mm256_slli_epi16(words, 7) & _mm256_set1_epi16(kFp8Mask);
      const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
      Store(to + i, ToBfloat16(_mm256_cvtph_ps(low) * gain, _mm256_cvtph_ps(high) * gain));
    }
  }
  static Table MakeTable(const float* levels, float scale) {
    const __m128i by_byte = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    const __m256i values = ToBfloat16(_mm256_loadu_ps(levels) * scale, _mm256_loadu_ps(levels + 8) * scale);
    const __m256i bytes = _mm256_shuffle_epi8(values, _mm256_broadcastsi128_si256(by_byte));
    return {_mm256_permute4x64_epi64(bytes, 0x88), _mm256_permute4x64_epi64(bytes, 0xDD)};
  }
  static void LookUp(const Table& table, const uint8_t* codes, uint16_t* to) {
    // The words are ordered so that the unpacking below, which stays within each half, leaves the weights in order.
    const __m256i pairs = _mm256_cvtepu8_epi16(_mm_shuffle_epi32(_mm_loadu_si128((const __m128i*)codes), 0xD8));
    const __m256i nibbles = (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(table.low_bytes, nibbles);
    const __m256i high = _mm256_shuffle_epi8(table.high_bytes, nibbles);
    Store(to, _mm256_unpacklo_epi8(low, high));
    Store(to + 16, _mm256_unpackhi_epi8(low, high));
  }
  // A shuffle stays within each half of a register, so each half can have a table of its own.
  static void LookUpHalves(const Table& first, const Table& second, const uint8_t* codes, uint16_t* to) {
    const __m256i pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i*)codes));
    const __m256i nibbles = (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(_mm256_blend_epi32(first.low_bytes, second.low_bytes, 0xF0), nibbles);
    const __m256i high = _mm256_shuffle_epi8(_mm256_blend_epi32(first.high_bytes, second.high_bytes, 0xF0), nibbles);
    const __m256i fronts = _mm256_unpacklo_epi8(low, high), backs = _mm256_unpackhi_epi8(low, high);
    Store(to, _mm256_permute2x128_si256(fronts, backs, 0x20));
    Store(to + 16, _mm256_permute2x128_si256(fronts, backs, 0x31));
  }
};

}  // namespace

const Multiplier kAvx2Multiplier{Widen<Avx2>, Multiply<Avx2>, Multiply<Avx2Int8>, Decode<Avx2Decoder>, Avx2::kMaxRows};
const Multiplier kDoubledAvx2Multiplier{Widen<Doubled<Avx2>>, Multiply<Doubled<Avx2>>, Multiply<Doubled<Avx2Int8>>,
                                        Decode<Avx2Decoder>, Doubled<Avx2>::kMaxRows};

}  // namespace moemesh
