// Attention in vectors of eight floats.
#include "attention_segments.h"
#include "attention_tiles.h"

namespace moemesh {
namespace {

struct Avx2 {
  using Floats = __m256;
  using Words = __m256i;
  static constexpr int kLanes = 8;
  static constexpr int kRowVectors = 2;  // of attention_tiles.h
  static constexpr int kRowsAtOnce = 2;  // of attention_segments.h

  static Floats Broadcast(float x) { return _mm256_set1_ps(x); }
  static Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
  static float Largest(Floats x) {
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
  }

  static Words Load(const uint8_t* bytes) { return _mm256_loadu_si256((const __m256i*)bytes); }
  static Floats FromHalves(const uint16_t* words) { return _mm256_cvtph_ps(_mm_load_si128((const __m128i*)words)); }
  static Floats FromBfloat16(const uint16_t* words) {
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_load_si128((const __m128i*)words)), 16);
  }
  static Floats FromFp8(const uint8_t* codes) {
    const __m128i words = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)codes));
    return _mm256_cvtph_ps(_mm_slli_epi16(words, 7) & _mm_set1_epi16(kHalfMask));
  }
  // One multiplication picks a byte of each word, extends its sign and shifts it.
  static Words ToHalves(Words codes, int16_t factors) {
    return _mm256_maddubs_epi16(_mm256_set1_epi16(factors), codes) & _mm256_set1_epi16(kHalfMask);
  }
  static Words EvensToHalves(Words codes) { return ToHalves(codes, 0x0080); }
  static Words OddsToHalves(Words codes) { return ToHalves(codes, static_cast<int16_t>(0x8000)); }

  static void Interleave16(Words a, Words b, Words* to) {
    to[0] = _mm256_unpacklo_epi16(a, b), to[1] = _mm256_unpackhi_epi16(a, b);
  }
  static void Interleave32(Words a, Words b, Words* to) {
    to[0] = _mm256_unpacklo_epi32(a, b), to[1] = _mm256_unpackhi_epi32(a, b);
  }
  static void Interleave64(Words a, Words b, Words* to) {
    to[0] = _mm256_unpacklo_epi64(a, b), to[1] = _mm256_unpackhi_epi64(a, b);
  }
  static void JoinEights(Words*) {}  // eight keys already fill half a vector
};

}  // namespace

const Attender kAvx2Attender{Avx2::kLanes, Attend<Avx2>, AttendSegment<Avx2>, MergeSegments<Avx2>};

}  // namespace moemesh
