// What the FFI handler (delta_rule.cc) asks of the code that needs AVX2.
#pragma once
#include <cstdint>

namespace moemesh {

constexpr int64_t kVector = 8;                    // floats
constexpr int64_t kStripColumns = 4 * kVector;  // of a state, which stay in the first-level cache over a chunk

// One head of one sequence. Each input points at the sequence's first token, at this head or its group.
struct HeadRun {
  float* state;  // [key_width, value_width]
  const float *q, *k, *v, *decay, *beta;
  float* outputs;
  int64_t tokens, groups, heads, key_width, value_width;
  int64_t decay_width;  // key_width, or 1 if the head has one decay
  bool is_new, corrects;
  bool has_guesses;  // the state is then left as it was
};

// `scratch` has room for key_width * kStripColumns floats.
void RunHead(const HeadRun& run, float* scratch);

}  // namespace moemesh
