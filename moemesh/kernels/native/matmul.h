// What the FFI handler (matmul.cc) asks of each instruction set (avx2.cc, avx512.cc, packed.cc).
#pragma once
#include <cstdint>

namespace moemesh {

// Inputs are padded with zeros to a multiple of this width, so only weights have a ragged end.
constexpr int64_t kInputAlignment = 32;

// y[rows, columns] = x[rows, depth] * w[columns, depth]^T, with w in the order in which checkpoints store it.
struct Block {
  const void* x;
  const void* w;
  float* y;
  int64_t rows, columns, depth;
  int64_t x_stride, y_stride;  // in elements
};

void MultiplyAvx2(const Block& block);      // x is float32, and w bfloat16
void MultiplyInt8Avx2(const Block& block);  // x is float32, and w int8
void MultiplyAvx512(const Block& block);    // both are bfloat16

enum Code : int64_t { kBfloat16, kFp8, kMxfp4, kInt4, kInt8 };  // CODES in __init__.py

// One packed matrix. A block of height * width weights shares a scale; its width is a multiple of kInputAlignment.
struct Packing {
  Code code;
  const uint8_t* codes;
  const uint8_t* scales;  // float32, bfloat16 or an exponent, by `scale_bytes`
  int64_t scale_bytes, height, width;
};

static inline int64_t WeightsPerByte(Code code) { return code == kMxfp4 || code == kInt4 ? 2 : 1; }

// int8 is left unscaled, which is exact. Its one scale for each row is applied to the product.
void DecodeRows(const Packing& packing, int64_t first_row, int64_t rows, int64_t depth, uint16_t* to);

}  // namespace moemesh
