// The XLA FFI handler of the grouped matmul; ../matmul.py states what it computes.
#include "matmul.h"

#include <algorithm>
#include <vector>

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moemesh {
namespace {

constexpr int64_t kBlockColumns = 32;  // few enough rows of weights to stay in the L2 cache between passes

// One group's rows times one matrix. It owns the work items from `first_item` on, one to a block of columns.
struct Product {
  Block whole;
  int64_t first_item;
};

ffi::Error GroupedMatmul(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::BufferR1<ffi::S32> sizes,
                         ffi::BufferR0<ffi::S32> layer_index, ffi::RemainingArgs stacks,
                         ffi::RemainingRets results) {
  const int64_t rows = x.dimensions()[0], x_stride = x.dimensions()[1];
  const int64_t groups = sizes.element_count(), layer = *layer_index.typed_data();
  const int64_t x_row_bytes = x_stride * ffi::ByteWidth(x.element_type());

  std::vector<Product> products;
  int64_t items = 0;
  for (size_t i = 0; i < stacks.size(); i++) {
    auto stack = stacks.get<ffi::Buffer<ffi::BF16>>(i);
    auto result = results.get<ffi::BufferR2<ffi::F32>>(i);
    if (!stack.has_value() || !result.has_value()) return ffi::Error::InvalidArgument("wrong operand types");
    const int64_t columns = (*result)->dimensions()[1], depth = stack->dimensions().back();
    const int64_t group_elements = columns * depth;
    if (x_stride % kInputAlignment || x_stride < depth || (*result)->dimensions()[0] != rows || layer < 0 ||
        (layer + 1) * groups * group_elements > static_cast<int64_t>(stack->element_count())) {
      return ffi::Error::InvalidArgument("wrong shape, or layer out of range");
    }
    float* y = (*result)->typed_data();
    int64_t row = 0;
    for (int64_t group = 0; group < groups; group++) {
      const int64_t size = sizes.typed_data()[group];
      if (size < 0 || size > rows - row) return ffi::Error::InvalidArgument("group sizes exceed the rows");
      if (size == 0) continue;
      const Block whole{static_cast<const char*>(x.untyped_data()) + row * x_row_bytes,
                        stack->typed_data() + (layer * groups + group) * group_elements,
                        y + row * columns, size, columns, depth, x_stride, columns};
      products.push_back({whole, items});
      items += (columns + kBlockColumns - 1) / kBlockColumns;
      row += size;
    }
    std::fill(y + row * columns, y + rows * columns, 0.0f);
  }

  // The caller chooses the instruction set, and with it the type of x.
  const auto multiply = x.element_type() == ffi::BF16 ? MultiplyAvx512 : MultiplyAvx2;
  ParallelFor(pool, items, [&](int64_t item) {
    const auto starts_later = [](int64_t i, const Product& product) { return i < product.first_item; };
    const Product& product = *(std::upper_bound(products.begin(), products.end(), item, starts_later) - 1);
    const int64_t column = (item - product.first_item) * kBlockColumns;
    Block block = product.whole;
    block.w += column * block.depth;
    block.y += column;
    block.columns = std::min(kBlockColumns, block.columns - column);
    multiply(block);
  });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moemesh

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(moemesh_grouped_matmul, moemesh::GroupedMatmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets());

#pragma GCC visibility pop
