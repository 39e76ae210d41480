// The XLA FFI handler of the delta rule; ../delta_rule/api.py states what it computes.
#include "delta_rule.h"

#include <algorithm>
#include <vector>

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moemesh {
namespace {

using Integers = ffi::BufferR1<ffi::S32>;
using Vectors = ffi::BufferR3<ffi::F32>;
using States = ffi::Buffer<ffi::F32, 5>;

// Where the vector of a token and a head starts, in an array [tokens, heads, width].
float* VectorAt(const Vectors& array, int64_t token, int64_t head) {
  return array.typed_data() + (token * array.dimensions()[1] + head) * array.dimensions()[2];
}

// The first argument and `states` are the same memory. In a step with guesses, `rest` is the count of decodes.
ffi::Error DeltaRule(ffi::ThreadPool pool, States, Vectors q, Vectors k, Vectors v, Vectors decay, Vectors beta,
                     ffi::BufferR0<ffi::S32> layer_index, Integers query_starts, Integers query_lens, Integers seq_lens,
                     Integers request_slots, ffi::RemainingArgs rest, ffi::Result<Vectors> outputs,
                     ffi::Result<States> states, bool corrects) {
  const size_t decodes = rest.empty() ? 0 : *rest.get<ffi::BufferR0<ffi::S32>>(0)->typed_data();
  const int64_t layer = *layer_index.typed_data();
  const int64_t tokens = v.dimensions()[0];
  const int64_t slots = states->dimensions()[1];
  HeadRun run{};
  run.groups = k.dimensions()[1];
  run.heads = v.dimensions()[1];
  run.key_width = k.dimensions()[2];
  run.value_width = v.dimensions()[2];
  run.decay_width = decay.dimensions()[2];
  run.corrects = corrects;
  if (layer < 0 || layer >= states->dimensions()[0] || states->dimensions()[2] != run.heads ||
      states->dimensions()[3] != run.key_width || states->dimensions()[4] != run.value_width) {
    return ffi::Error::InvalidArgument("wrong shape, or layer out of range");
  }

  // A thread's first claim is a long run of these, so each run has some of every sequence, be it chunk or decode.
  std::vector<HeadRun> runs;
  int64_t used_tokens = 0;
  for (int64_t head = 0; head < run.heads; head++) {
    const int64_t group = head / (run.heads / run.groups);
    for (size_t sequence = 0; sequence < seq_lens.element_count(); sequence++) {
      const int64_t first = query_starts.typed_data()[sequence];
      const int64_t slot = request_slots.typed_data()[sequence];
      run.tokens = query_lens.typed_data()[sequence];
      if (run.tokens == 0) continue;  // padding
      if (first < 0 || run.tokens < 0 || first + run.tokens > tokens || slot < 0 || slot >= slots) {
        return ffi::Error::InvalidArgument("a sequence's tokens or request slot are out of range");
      }
      run.is_new = seq_lens.typed_data()[sequence] == run.tokens;
      run.has_guesses = sequence < decodes && run.tokens > 1;
      run.state = states->typed_data() + ((layer * slots + slot) * run.heads + head) * run.key_width * run.value_width;
      run.q = VectorAt(q, first, group);
      run.k = VectorAt(k, first, group);
      run.v = VectorAt(v, first, head);
      run.decay = VectorAt(decay, first, head);
      run.beta = VectorAt(beta, first, head);
      run.outputs = VectorAt(*outputs, first, head);
      runs.push_back(run);
      used_tokens = std::max(used_tokens, first + run.tokens);
    }
  }

  std::fill(VectorAt(*outputs, used_tokens, 0), VectorAt(*outputs, tokens, 0), 0.0f);
  ParallelFor(pool, runs.size(), [&](int64_t index) {
    RunHead(runs[index], ThreadScratch<float>(run.key_width * kStripColumns));
  });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moemesh

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(moemesh_delta_rule, moemesh::DeltaRule,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<moemesh::States>()
                                  .Arg<moemesh::Vectors>()
                                  .Arg<moemesh::Vectors>()
                                  .Arg<moemesh::Vectors>()
                                  .Arg<moemesh::Vectors>()
                                  .Arg<moemesh::Vectors>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .RemainingArgs()
                                  .Ret<moemesh::Vectors>()
                                  .Ret<moemesh::States>()
                                  .Attr<bool>("corrects"));

#pragma GCC visibility pop
