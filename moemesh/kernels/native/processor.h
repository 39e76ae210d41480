// The instruction sets that the kernels are compiled for.
#pragma once
#include <cstdint>

namespace moemesh {

// VERSIONS in __init__.py. A processor that runs one runs the later ones too.
enum InstructionSet : int64_t { kAvx512Bf16, kAvx512, kAvx2, kInstructionSets };

}  // namespace moemesh
