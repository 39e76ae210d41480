// What the two versions for AVX-512 share. See matmul_tiles.h on linkage.
#pragma once
#include "matmul_tiles.h"
#include "packed_rows.h"

namespace moemesh {
namespace {

struct Avx512Sums {
  using Sum = __m512;
  static constexpr int kStep = 32;
  static constexpr int kMaxRows = 6;  // 24 sums, 6 inputs and 1 weight, of 32 registers

  static __m256 Fold(Sum sum) { return _mm512_castps512_ps256(sum) + _mm512_extractf32x8_ps(sum, 1); }
  static __m128 Totals(Sum a, Sum b, Sum c, Sum d) { return LaneTotals(Fold(a), Fold(b), Fold(c), Fold(d)); }
};

// Thirty-two floats, rounded to nearest even.
inline __m512i ToBfloat16(__m512 low, __m512 high) {
#ifdef __AVX512BF16__
  return (__m512i)_mm512_cvtne2ps_pbh(high, low);
#else
  const auto round = [](__m512 x) {
    const __v16su bits = (__v16su)x;
    return (__m512i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  };
  const __m512i in_order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return _mm512_permutexvar_epi64(in_order, _mm512_packus_epi32(round(low), round(high)));
#endif
}

inline __m512i Int8ToBfloat16(const int8_t* codes) {
  const auto sixteen = [](const int8_t* at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)at)));
  };
  return ToBfloat16(sixteen(codes), sixteen(codes + 16));
}

struct Avx512Decoder {
  using Table = __m512i;  // the sixteen values twice, because a lookup reads five bits

  static void DecodeInt8(const uint8_t* codes, uint16_t* to) {
    _mm512_storeu_si512(to, Int8ToBfloat16((const int8_t*)codes));
  }
  static void DecodeFp8(float gain, const uint8_t* codes, uint16_t* to) {
    const __m512i words = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)codes));
    const __m512i halves = _mm512_slli_epi16(words, 7) & _mm512_set1_epi16(kFp8Mask);
    const __m256i low = _mm512_castsi512_si256(halves), high = _mm512_extracti64x4_epi64(halves, 1);
    _mm512_storeu_si512(to, ToBfloat16(_mm512_cvtph_ps(low) * gain, _mm512_cvtph_ps(high) * gain));
  }
  static Table MakeTable(const float* levels, float scale) {
    const __m512 values = _mm512_loadu_ps(levels) * scale;
    return ToBfloat16(values, values);
  }
  static void LookUp(Table table, const uint8_t* codes, uint16_t* to) {
    const __m512i pairs = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)codes));
    _mm512_storeu_si512(to, _mm512_permutexvar_epi16(pairs | _mm512_slli_epi32(pairs, 12), table));
  }
  // The fifth bit of an index chooses the table.
  static void LookUpHalves(Table first, Table second, const uint8_t* codes, uint16_t* to) {
    const __m512i pairs = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)codes));
    const __m512i nibbles = (pairs | _mm512_slli_epi32(pairs, 12)) & _mm512_set1_epi16(15);
    const __m512i indices = nibbles | _mm512_maskz_set1_epi16(0xFFFF0000, 16);
    _mm512_storeu_si512(to, _mm512_permutexvar_epi16(indices, _mm512_mask_blend_epi64(0xF0, first, second)));
  }
};

}  // namespace
}  // namespace moemesh
