// Which versions of the kernels this processor can run.
#include "processor.h"

#pragma GCC visibility push(default)

// `kInstructionSets` if it runs none.
extern "C" int moemesh_best_instruction_set() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx2) return moemesh::kInstructionSets;
  if (!avx512) return moemesh::kAvx2;
  return __builtin_cpu_supports("avx512bf16") ? moemesh::kAvx512Bf16 : moemesh::kAvx512;
}

#pragma GCC visibility pop
