// Attention in vectors of sixteen floats.
#include "attention_tiles.h"

namespace moemesh {
namespace {

struct Avx512 {
  using Sum = __m512;
  static constexpr int kAttentionVectors = 4;
};

}  // namespace

void AttendAvx512(const QueryTile& tile, float* scratch) { Attend<Avx512>(tile, scratch); }

}  // namespace moemesh
