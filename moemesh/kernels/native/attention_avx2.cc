// Attention in vectors of eight floats.
#include "attention_tiles.h"

namespace moemesh {
namespace {

struct Avx2 {
  using Sum = __m256;
  static constexpr int kAttentionVectors = 2;
};

}  // namespace

void AttendAvx2(const QueryTile& tile, float* scratch) { Attend<Avx2>(tile, scratch); }

}  // namespace moemesh
