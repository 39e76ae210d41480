// Decodes packed weights to bfloat16, rounding as ../packed.py does. It needs AVX2, which AVX-512 includes.
#include <immintrin.h>

#include "matmul.h"

namespace moemesh {
namespace {

// Sixteen floats, rounded to nearest even.
__m256i ToBfloat16(__m256 low, __m256 high) {
  const auto round = [](__m256 x) {
    const __v8su bits = (__v8su)x;
    return (__m256i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  };
  return _mm256_permute4x64_epi64(_mm256_packus_epi32(round(low), round(high)), 0xD8);
}

__m256i WidenBytes(const uint8_t* codes) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)codes)); }

void DecodeInt8(const uint8_t* codes, int64_t count, uint16_t* to) {
  for (int64_t i = 0; i < count; i += 16) {
    const auto eight = [&](int64_t at) {
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(codes + at))));
    };
    _mm256_storeu_si256((__m256i*)(to + i), ToBfloat16(eight(i), eight(i + 8)));
  }
}

// Shifted left by seven, E4M3 is a float16 that is 256 times too small.
void DecodeFp8(const uint8_t* codes, int64_t count, float scale, uint16_t* to) {
  for (int64_t i = 0; i < count; i += 16) {
    const __m256i halves = _mm256_slli_epi16(WidenBytes(codes + i), 7) & _mm256_set1_epi16(-0x4080);
    const auto values = [&](__m128i eight) { return _mm256_cvtph_ps(eight) * (256 * scale); };
    const __m256i rounded = ToBfloat16(values(_mm256_castsi256_si128(halves)), values(_mm256_extracti128_si256(halves, 1)));
    _mm256_storeu_si256((__m256i*)(to + i), rounded);
  }
}

// A group has only sixteen values, so they are scaled once and then looked up, a byte at a time.
void DecodeNibbles(const uint8_t* codes, int64_t count, float scale, const __m256* levels, uint16_t* to) {
  const __m256i by_byte = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  const __m256i table = _mm256_shuffle_epi8(ToBfloat16(levels[0] * scale, levels[1] * scale), by_byte);
  const __m256i low_bytes = _mm256_permute4x64_epi64(table, 0x88), high_bytes = _mm256_permute4x64_epi64(table, 0xDD);
  for (int64_t i = 0; i < count; i += 32) {
    // The words are ordered so that the unpacking below, which stays within each half, leaves the weights in order.
    const __m128i words = _mm_shuffle_epi32(_mm_loadu_si128((const __m128i*)(codes + i / 2)), 0xD8);
    const __m256i pairs = _mm256_cvtepu8_epi16(words);
    const __m256i nibbles = (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(low_bytes, nibbles), high = _mm256_shuffle_epi8(high_bytes, nibbles);
    _mm256_storeu_si256((__m256i*)(to + i), _mm256_unpacklo_epi8(low, high));
    _mm256_storeu_si256((__m256i*)(to + i + 16), _mm256_unpackhi_epi8(low, high));
  }
}

float ScaleAt(const Packing& packing, int64_t index) {
  if (packing.scale_bytes == 4) return reinterpret_cast<const float*>(packing.scales)[index];
  const uint32_t bits = packing.scale_bytes == 2 ? reinterpret_cast<const uint16_t*>(packing.scales)[index] << 16
                                                 : packing.scales[index] << 23;
  return __builtin_bit_cast(float, bits);
}

}  // namespace

void DecodeRows(const Packing& packing, int64_t first_row, int64_t rows, int64_t depth, uint16_t* to) {
  const __m256 int4[] = {{-8, -7, -6, -5, -4, -3, -2, -1}, {0, 1, 2, 3, 4, 5, 6, 7}};
  const __m256 mxfp4[] = {{0, 0.5, 1, 1.5, 2, 3, 4, 6}, {-0.0, -0.5, -1, -1.5, -2, -3, -4, -6}};
  const int64_t per_byte = WeightsPerByte(packing.code), across = (depth + packing.width - 1) / packing.width;
  for (int64_t row = first_row; row < first_row + rows; row++, to += depth) {
    const uint8_t* codes = packing.codes + row * depth / per_byte;
    for (int64_t byte = 0; byte < depth / per_byte; byte += 64) _mm_prefetch(codes + byte + 8192, _MM_HINT_T1);
    for (int64_t first = 0, index = row / packing.height * across; first < depth; first += packing.width, index++) {
      const int64_t count = depth - first < packing.width ? depth - first : packing.width;
      if (packing.code == kInt8) {
        DecodeInt8(codes + first, count, to + first);
      } else if (packing.code == kFp8) {
        DecodeFp8(codes + first, count, ScaleAt(packing, index), to + first);
      } else {
        DecodeNibbles(codes + first / 2, count, ScaleAt(packing, index), packing.code == kInt4 ? int4 : mxfp4, to + first);
      }
    }
  }
}

}  // namespace moemesh
