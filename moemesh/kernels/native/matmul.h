// What the FFI handler (matmul.cc) asks of each instruction set (matmul_*.cc).
#pragma once
#include <cstdint>

namespace moemesh {

// Inputs are padded with zeros to a multiple of this width, so only weights have a ragged end.
constexpr int64_t kInputAlignment = 32;
constexpr int64_t kTileColumns = 4;     // the rows of w that are multiplied together
constexpr int64_t kStreamAhead = 8192;  // the bytes by which fetching leads reading

// Which rows of w a tile takes, where one pass reads them from memory. It changes no result.
enum Reading {
  kNeighbours,  // in one stream, fetched far ahead into the L2 cache
  kQuarters,    // a row from each quarter of the block: four streams, each of which the processor fetches for itself
};

// y[rows, columns] = x[rows, depth] * w[columns, depth]^T, with w in the order in which checkpoints store it.
struct Block {
  const void* x;
  const void* w;
  float* y;
  int64_t rows, columns, depth;
  int64_t x_stride, y_stride;  // in elements
  Reading reading = kNeighbours;
};

enum Code : int64_t { kBfloat16, kFp8, kMxfp4, kNvfp4, kInt4, kInt8, kCodes };  // CODES in __init__.py

// One packed matrix. A block of height * width weights shares a scale; its width is a multiple of kInputAlignment,
// or for NVFP4 half of that.
struct Packing {
  Code code;
  const uint8_t* codes;
  const uint8_t* scales;  // null, or by `scale_bytes` float32, bfloat16, or the bits of an exponent or of E4M3
  int64_t scale_bytes, height, width;
};

static inline int64_t WeightsPerByte(Code code) { return code == kMxfp4 || code == kNvfp4 || code == kInt4 ? 2 : 1; }

// Some rows of a packed matrix, and where they go as bfloat16.
struct Rows {
  int64_t first, count, depth;
  uint16_t* to;
};

// A scale that a whole row of weights shares is left out here, which is exact, and applied to the product.
struct Multiplier {
  void (*widen)(const uint16_t* x, float* to, int64_t count);  // into the order that it reads; null if x stays bfloat16
  void (*multiply)(const Block&);                              // w is bfloat16
  void (*multiply_int8)(const Block&);                         // which widens w as it reads it
  void (*decode)(const Packing, const Rows&);
  int64_t rows_in_pass;  // of x, for each reading of w
};

extern const Multiplier kAvx512Bf16Multiplier;
extern const Multiplier kAvx512Multiplier;
extern const Multiplier kAvx2Multiplier;
extern const Multiplier kDoubledAvx2Multiplier;  // adds in AVX-512's order, a row at a time

}  // namespace moemesh
