// What the FFI handler (matmul.cc) asks of each instruction set (avx2.cc, avx512.cc).
#pragma once
#include <cstdint>

namespace moemesh {

// Inputs are padded with zeros to a multiple of this width, so only weights have a ragged end.
constexpr int64_t kInputAlignment = 32;

// y[rows, columns] = x[rows, depth] * w[columns, depth]^T, with w in bfloat16 as checkpoints store it.
struct Block {
  const void* x;
  const uint16_t* w;
  float* y;
  int64_t rows, columns, depth;
  int64_t x_stride, y_stride;  // in elements
};

void MultiplyAvx2(const Block& block);    // x is float32
void MultiplyAvx512(const Block& block);  // x is bfloat16

}  // namespace moemesh
