// The short convolution of one vector of channels. The last few tokens' rows are kept in a ring.
#include <immintrin.h>

#include "convolution.h"
#include "exp.h"

namespace moemesh {
namespace {

constexpr int64_t kLanes = 8;
constexpr float kL2Epsilon = 1e-6f;  // L2_EPSILON in ../convolution/base.py

// To the nearest even.
__m256 RoundToBfloat16(__m256 x) {
  const __v8su bits = (__v8su)x;
  const __m256 rounded = (__m256)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  return x == x ? rounded : x;  // a NaN could carry into the sign
}

__m256 LoadBfloat16(const uint16_t* from) {
  const __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
}

// The values are rounded already.
void StoreBfloat16(uint16_t* to, __m256 values) {
  const __m256i words = _mm256_srli_epi32(_mm256_castps_si256(values), 16);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), halves);
}

__m256 Silu(__m256 x) {
  const __m256 small = Exp(x < 0 ? x : -x);
  return x * (x < 0 ? small : 1.0f) / (1 + small);
}

// Gives zeros for rows before the sequence's start, where a request slot still holds its last occupant's.
void ReadHistory(const VectorRun& run, float* window) {
  for (int64_t row = 0; row < run.kept; row++) {
    const bool exists = run.earlier_tokens >= run.kept - row;
    for (int64_t i = 0; i < run.width; i += kLanes) {
      const __m256 values = exists ? LoadBfloat16(run.history + row * run.channels + i) : __m256{};
      _mm256_storeu_ps(window + row * run.width + i, values);
    }
  }
}

void WriteHistory(const VectorRun& run, const float* window) {
  for (int64_t row = 0; row < run.kept; row++) {
    const float* values = window + (run.tokens + row) % (run.kept + 1) * run.width;
    for (int64_t i = 0; i < run.width; i += kLanes) {
      StoreBfloat16(run.history + row * run.channels + i, _mm256_loadu_ps(values + i));
    }
  }
}

// Adds the token's row to the window, and writes its weighted sum to `result`.
void Filter(const VectorRun& run, int64_t token, float* window, float* result) {
  const int64_t taps = run.kept + 1;
  const float* inputs = run.inputs + token * run.channels;
  float* newest = window + (token + run.kept) % taps * run.width;
  for (int64_t i = 0; i < run.width; i += kLanes) {
    _mm256_storeu_ps(newest + i, RoundToBfloat16(_mm256_loadu_ps(inputs + i)));
  }

  for (int64_t tap = 0; tap < taps; tap++) {
    const float* row = window + (token + tap) % taps * run.width;
    const float* weights = run.taps + tap * run.channels;
    const float* sums = tap == 0 ? run.bias : result;
    for (int64_t i = 0; i < run.width; i += kLanes) {
      const __m256 sum = _mm256_loadu_ps(sums + i);
      _mm256_storeu_ps(result + i, _mm256_fmadd_ps(_mm256_loadu_ps(row + i), _mm256_loadu_ps(weights + i), sum));
    }
  }
}

void ActivateAndScale(const VectorRun& run, float* result) {
  __m256 squares = {};
  for (int64_t i = 0; i < run.width; i += kLanes) {
    const __m256 activated = Silu(_mm256_loadu_ps(result + i));
    _mm256_storeu_ps(result + i, activated);
    squares = _mm256_fmadd_ps(activated, activated, squares);
  }
  if (run.length == 0) return;

  float total = kL2Epsilon;
  for (int lane = 0; lane < kLanes; lane++) total += squares[lane];
  const float scale = run.length / __builtin_sqrtf(total);
  for (int64_t i = 0; i < run.width; i += kLanes) _mm256_storeu_ps(result + i, _mm256_loadu_ps(result + i) * scale);
}

}  // namespace

void Convolve(const VectorRun& given, float* window) {
  const VectorRun run = given;  // which no store can change, so its fields stay in registers
  ReadHistory(run, window);
  for (int64_t token = 0; token < run.tokens; token++) {
    float* result = run.results + token * run.result_stride;
    Filter(run, token, window, result);
    ActivateAndScale(run, result);
  }
  if (!run.has_guesses) WriteHistory(run, window);
}

}  // namespace moemesh
