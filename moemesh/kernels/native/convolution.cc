// The XLA FFI handler of the short convolution; ../convolution/api.py states what it computes.
#include "convolution.h"

#include <vector>

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moemesh {
namespace {

using Integers = ffi::BufferR1<ffi::S32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using Histories = ffi::BufferR4<ffi::BF16>;

// The first argument and `histories` are the same memory. There is a result and a length for each part.
// In a step with guesses, `rest` is the count of decodes.
ffi::Error Convolution(ffi::ThreadPool pool, Histories, Matrix x, Matrix taps, ffi::BufferR1<ffi::F32> bias,
                       ffi::BufferR0<ffi::S32> layer_index, Integers query_starts, Integers query_lens,
                       Integers seq_lens, Integers request_slots, ffi::RemainingArgs rest,
                       ffi::Result<Histories> histories, ffi::RemainingRets results, ffi::Span<const float> lengths) {
  const size_t decodes = rest.empty() ? 0 : *rest.get<ffi::BufferR0<ffi::S32>>(0)->typed_data();
  const int64_t layer = *layer_index.typed_data();
  const int64_t tokens = x.dimensions()[0];
  const int64_t slots = histories->dimensions()[1];
  VectorRun run{};
  run.channels = x.dimensions()[1];
  run.kept = histories->dimensions()[2];
  if (layer < 0 || layer >= histories->dimensions()[0] || histories->dimensions()[3] != run.channels ||
      taps.dimensions()[0] != run.kept + 1) {
    return ffi::Error::InvalidArgument("wrong shape, or layer out of range");
  }

  std::vector<VectorRun> runs;
  int64_t channel = 0;
  for (size_t part = 0; part < results.size(); part++) {
    const auto result = *results.get<ffi::BufferR3<ffi::F32>>(part);  // [tokens, groups, width]
    run.width = result->dimensions()[2];
    run.result_stride = result->dimensions()[1] * run.width;
    run.length = lengths[part];
    for (int64_t column = 0; column < run.result_stride; column += run.width, channel += run.width) {
      run.taps = taps.typed_data() + channel;
      run.bias = bias.typed_data() + channel;
      for (size_t sequence = 0; sequence < seq_lens.element_count(); sequence++) {
        const int64_t first = query_starts.typed_data()[sequence];
        const int64_t slot = request_slots.typed_data()[sequence];
        run.tokens = query_lens.typed_data()[sequence];
        if (run.tokens == 0) continue;  // padding
        if (first < 0 || run.tokens < 0 || first + run.tokens > tokens || slot < 0 || slot >= slots) {
          return ffi::Error::InvalidArgument("a sequence's tokens or request slot are out of range");
        }
        run.earlier_tokens = seq_lens.typed_data()[sequence] - run.tokens;
        run.has_guesses = sequence < decodes && run.tokens > 1;
        run.inputs = x.typed_data() + first * run.channels + channel;
        run.history = histories->typed_data() + (layer * slots + slot) * run.kept * run.channels + channel;
        run.results = result->typed_data() + first * run.result_stride + column;
        runs.push_back(run);
      }
    }
  }

  ParallelFor(pool, runs.size(), [&](int64_t index) {
    const VectorRun& own = runs[index];
    Convolve(own, ThreadScratch<float>((own.kept + 1) * own.width));
  });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moemesh

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(moemesh_convolution, moemesh::Convolution,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<moemesh::Histories>()
                                  .Arg<moemesh::Matrix>()
                                  .Arg<moemesh::Matrix>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .Arg<moemesh::Integers>()
                                  .RemainingArgs()
                                  .Ret<moemesh::Histories>()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const float>>("lengths"));

#pragma GCC visibility pop
