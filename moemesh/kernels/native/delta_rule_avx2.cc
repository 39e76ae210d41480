// The delta rule for one head. The columns of a state do not meet, so each strip of them takes all the tokens in turn.
// Every token gets the same operations in the same order, so the cuts between chunks change no bit.
#include <immintrin.h>

#include <cstring>

#include "delta_rule.h"

namespace moemesh {
namespace {

// Takes the columns from `column` on through one token. They lie in `strip`, with `stride` floats between rows.
template <int kVectors>
void RunToken(const HeadRun& run, int64_t token, int64_t column, float* strip, int64_t stride) {
  const int64_t rows = run.key_width;
  const float* q = run.q + token * run.groups * rows;
  const float* k = run.k + token * run.groups * rows;
  const float* decay = run.decay + token * run.heads * run.decay_width;
  const int64_t decay_step = run.decay_width > 1;
  const int64_t first_value = token * run.heads * run.value_width + column;

  __m256 recalled[kVectors] = {};
  if (run.corrects) {
    for (int64_t row = 0; row < rows; row++) {
      const __m256 decayed_key = _mm256_set1_ps(k[row] * decay[row * decay_step]);
      for (int i = 0; i < kVectors; i++) {
        recalled[i] = _mm256_fmadd_ps(decayed_key, _mm256_loadu_ps(strip + row * stride + i * kVector), recalled[i]);
      }
    }
  }

  __m256 written[kVectors];
  const __m256 beta = _mm256_set1_ps(run.beta[token * run.heads]);
  for (int i = 0; i < kVectors; i++) {
    written[i] = beta * (_mm256_loadu_ps(run.v + first_value + i * kVector) - recalled[i]);
  }

  __m256 output[kVectors] = {};
  for (int64_t row = 0; row < rows; row++) {
    const __m256 row_decay = _mm256_set1_ps(decay[row * decay_step]);
    const __m256 key = _mm256_set1_ps(k[row]);
    const __m256 query = _mm256_set1_ps(q[row]);
    for (int i = 0; i < kVectors; i++) {
      float* place = strip + row * stride + i * kVector;
      const __m256 state = _mm256_fmadd_ps(key, written[i], row_decay * _mm256_loadu_ps(place));
      _mm256_storeu_ps(place, state);
      output[i] = _mm256_fmadd_ps(query, state, output[i]);
    }
  }
  for (int i = 0; i < kVectors; i++) _mm256_storeu_ps(run.outputs + first_value + i * kVector, output[i]);
}

template <int kVectors>
void RunStrip(const HeadRun& run, int64_t column, float* scratch) {
  constexpr int64_t kColumns = kVectors * kVector;
  float* strip = run.state + column;
  if (run.tokens == 1) return RunToken<kVectors>(run, 0, column, strip, run.value_width);

  // In the state, a strip's rows are a power of two apart, and would push each other out of the cache.
  for (int64_t row = 0; row < run.key_width; row++) {
    std::memcpy(scratch + row * kColumns, strip + row * run.value_width, kColumns * sizeof(float));
  }
  if (run.is_new && run.has_guesses) std::memset(scratch, 0, run.key_width * kColumns * sizeof(float));
  for (int64_t token = 0; token < run.tokens; token++) RunToken<kVectors>(run, token, column, scratch, kColumns);
  if (run.has_guesses) return;
  for (int64_t row = 0; row < run.key_width; row++) {
    std::memcpy(strip + row * run.value_width, scratch + row * kColumns, kColumns * sizeof(float));
  }
}

}  // namespace

void RunHead(const HeadRun& run, float* scratch) {
  // A request slot still holds its last occupant's state when a new sequence starts there.
  if (run.is_new && !run.has_guesses) std::memset(run.state, 0, run.key_width * run.value_width * sizeof(float));
  int64_t column = 0;
  for (; column + kStripColumns <= run.value_width; column += kStripColumns) {
    RunStrip<kStripColumns / kVector>(run, column, scratch);
  }
  for (; column < run.value_width; column += kVector) RunStrip<1>(run, column, scratch);
}

}  // namespace moemesh
