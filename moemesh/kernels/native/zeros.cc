// The XLA FFI handler of an array of zeros; ../zeros.py says why.
#include <sys/mman.h>

#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moemesh {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

// Hands whole pages back to Linux, which supplies zeroed ones when they are next touched.
bool Discard(char* start, size_t size) {
#ifdef __linux__
  madvise(start, size, MADV_HUGEPAGE);
  return madvise(start, size, MADV_DONTNEED) == 0;
#else
  return false;
#endif
}

ffi::Error Zeros(ffi::Result<ffi::AnyBuffer> result) {
  char* start = static_cast<char*>(result->untyped_data());
  const size_t size = result->size_bytes(), head = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  const size_t middle = size > head ? (size - head) / kHugePage * kHugePage : 0;
  if (middle && Discard(start + head, middle)) {
    std::memset(start, 0, head);
    std::memset(start + head + middle, 0, size - head - middle);
  } else if (size) {
    std::memset(start, 0, size);
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moemesh

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(moemesh_zeros, moemesh::Zeros, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

#pragma GCC visibility pop
