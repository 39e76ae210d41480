// Attention in vectors of sixteen floats. It needs no BF16 instructions.
#include "attention_segments.h"
#include "attention_tiles.h"

namespace moemesh {
namespace {

struct Avx512 {
  using Floats = __m512;
  using Words = __m512i;
  static constexpr int kLanes = 16;
  static constexpr int kRowVectors = 4;  // of attention_tiles.h
  static constexpr int kRowsAtOnce = 4;  // of attention_segments.h

  static Floats Broadcast(float x) { return _mm512_set1_ps(x); }
  static Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
  static float Largest(Floats x) { return _mm512_reduce_max_ps(x); }

  static Words Load(const uint8_t* bytes) { return _mm512_loadu_si512(bytes); }
  static Floats FromHalves(const uint16_t* words) { return _mm512_cvtph_ps(_mm256_load_si256((const __m256i*)words)); }
  static Floats FromBfloat16(const uint16_t* words) {
    return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_load_si256((const __m256i*)words)), 16);
  }
  static Floats FromFp8(const uint8_t* codes) {
    const __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)codes));
    return _mm512_cvtph_ps(_mm256_slli_epi16(words, 7) & _mm256_set1_epi16(kHalfMask));
  }
  // One multiplication picks a byte of each word, extends its sign and shifts it.
  static Words ToHalves(Words codes, int16_t factors) {
    return _mm512_maddubs_epi16(_mm512_set1_epi16(factors), codes) & _mm512_set1_epi16(kHalfMask);
  }
  static Words EvensToHalves(Words codes) { return ToHalves(codes, 0x0080); }
  static Words OddsToHalves(Words codes) { return ToHalves(codes, static_cast<int16_t>(0x8000)); }

  static void Interleave16(Words a, Words b, Words* to) {
    to[0] = _mm512_unpacklo_epi16(a, b), to[1] = _mm512_unpackhi_epi16(a, b);
  }
  static void Interleave32(Words a, Words b, Words* to) {
    to[0] = _mm512_unpacklo_epi32(a, b), to[1] = _mm512_unpackhi_epi32(a, b);
  }
  static void Interleave64(Words a, Words b, Words* to) {
    to[0] = _mm512_unpacklo_epi64(a, b), to[1] = _mm512_unpackhi_epi64(a, b);
  }
  // Joins two transposed groups of eight keys, so that the halves of vector n hold word n and word 16 + n of all.
  static void JoinEights(Words* words) {
    for (int n = 0; n < 8; n++) {
      const Words first = words[n], second = words[8 + n];
      words[n] = _mm512_permutex2var_epi64(first, _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13), second);
      words[8 + n] = _mm512_permutex2var_epi64(first, _mm512_setr_epi64(2, 3, 10, 11, 6, 7, 14, 15), second);
    }
  }
};

}  // namespace

const Attender kAvx512Attender{Avx512::kLanes, Attend<Avx512>, AttendSegment<Avx512>, MergeSegments<Avx512>};

}  // namespace moemesh
