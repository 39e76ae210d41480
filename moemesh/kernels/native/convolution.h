// What the FFI handler (convolution.cc) asks of the code that needs AVX2.
#pragma once
#include <cstdint>

namespace moemesh {

// One vector of channels, over one sequence's tokens. Each pointer is at the vector's first channel.
struct VectorRun {
  const float* inputs;  // [tokens, channels]
  const float* taps;    // [kept + 1, channels]
  const float* bias;
  uint16_t* history;  // bfloat16 [kept, channels]
  float* results;     // [tokens, result_stride]
  int64_t tokens, earlier_tokens, kept;
  int64_t width, channels, result_stride;  // the width is a multiple of 8
  float length;                            // to which each result is scaled, or 0 if it is not
  bool has_guesses;                        // the history is then left as it was
};

// `window` is scratch, with room for (kept + 1) * width floats.
void Convolve(const VectorRun& run, float* window);

}  // namespace moemesh
