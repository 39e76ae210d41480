// The XLA FFI handler of the grouped matmul; ../matmul/api.py states what it computes.
#include "matmul.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "matmul_race.h"
#include "parallel.h"
#include "processor.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace moemesh {
namespace {

constexpr int64_t kBlockColumns = 32;  // few enough rows of weights to stay in the L2 cache between passes
// Widened rows of x must stay there too, but be enough to pay for each reading of the weights.
constexpr int64_t kWidenedBytes = 1 << 19;
constexpr int64_t kLeastWidenedRows = 48;
constexpr const Multiplier* kMultipliers[kInstructionSets] = {&kAvx512Bf16Multiplier, &kAvx512Multiplier,
                                                              &kAvx2Multiplier};

// A stack's code; the height and width of its blocks, or zeros; and the row scales that each of its matrices has.
constexpr size_t kFormatFields = 4;

// Rows of one group times its matrix. It owns the work items from `first_item` on, one to a block of columns.
struct Product {
  Block whole;
  Packing packing;
  const float* row_scales;  // null if there are none
  int64_t row_scale_stride;  // 0 if all rows share one
  int64_t first_item;
};

// Weights that one pass uses are decoded a tile at a time, so that they stay in the L1 cache.
void DecodeAndMultiply(const Multiplier& isa, const Packing& packing, int64_t column, Block block) {
  const int64_t end = column + block.columns, step = block.rows > isa.rows_in_pass ? kBlockColumns : kTileColumns;
  uint16_t* decoded = ThreadScratch<uint16_t>(step * block.depth);
  for (block.w = decoded; column < end; column += step, block.y += step) {
    block.columns = std::min(step, end - column);
    isa.decode(packing, {column, block.columns, block.depth, decoded});
    isa.multiply(block);
  }
}

// A block's rows of x as floats. A thread keeps them while its items of one call have the same rows.
const float* Widened(const Multiplier& isa, const Block& block, uint64_t call) {
  thread_local uint64_t last_call = 0;
  thread_local const void* last_x = nullptr;
  const int64_t count = block.rows * block.x_stride;
  float* widened = ThreadScratch<float>(count);
  if (call != last_call || block.x != last_x) isa.widen(static_cast<const uint16_t*>(block.x), widened, count);
  last_call = call;
  last_x = block.x;
  return widened;
}

void MultiplyColumns(const Method& method, const Product& product, int64_t column, uint64_t call) {
  const Multiplier& isa = *method.isa;
  const Packing& packing = product.packing;
  Block block = product.whole;
  block.reading = method.reading;
  if (isa.widen) block.x = Widened(isa, block, call);
  block.y += column;
  block.columns = std::min(kBlockColumns, block.columns - column);
  if (packing.code == kBfloat16) {
    block.w = packing.codes + 2 * column * block.depth;
    isa.multiply(block);
  } else if (packing.code == kInt8 && (block.rows <= isa.rows_in_pass || isa.widen)) {
    block.w = packing.codes + column * block.depth;  // where bfloat16 is widened too, decoding first gains little
    isa.multiply_int8(block);
  } else {
    DecodeAndMultiply(isa, packing, column, block);
  }
  if (!product.row_scales) return;
  const int64_t stride = product.row_scale_stride;
  const float* scales = product.row_scales + column * stride;
  for (int64_t row = 0; row < block.rows; row++) {
    for (int64_t i = 0; i < block.columns; i++) block.y[row * block.y_stride + i] *= scales[i * stride];
  }
}

void MultiplyAll(ffi::ThreadPool& pool, const Method& method, const std::vector<Product>& products, int64_t items) {
  static std::atomic<uint64_t> calls{0};
  const uint64_t call = ++calls;
  ParallelFor(pool, items, [&](int64_t item) {
    const auto starts_later = [](int64_t i, const Product& product) { return i < product.first_item; };
    const Product& product = *(std::upper_bound(products.begin(), products.end(), item, starts_later) - 1);
    MultiplyColumns(method, product, (item - product.first_item) * kBlockColumns, call);
  });
}

// Decoding and the number of rows both change which method is the quickest, so each case has a race of its own.
Race& RaceFor(int64_t instruction_set, Code code, bool has_single_rows) {
  static std::once_flag made[kInstructionSets][kCodes][2];
  static Race* races[kInstructionSets][kCodes][2];  // never freed, as a call may outlive the program's exit
  Race*& race = races[instruction_set][code][has_single_rows];
  std::call_once(made[instruction_set][code][has_single_rows], [&] {
    std::vector<const Multiplier*> multipliers{kMultipliers[instruction_set]};
    if (has_single_rows && instruction_set == kAvx512Bf16) multipliers.push_back(&kAvx512Multiplier);
    if (has_single_rows && instruction_set != kAvx2) multipliers.push_back(&kDoubledAvx2Multiplier);
    race = new Race(multipliers);
  });
  return *race;
}

// Multiplies products of few rows, which read `bytes` of weights.
void Stream(ffi::ThreadPool& pool, Race& race, const std::vector<Product>& products, int64_t items, int64_t bytes) {
  const Method& method = race.Next();
  const auto start = std::chrono::steady_clock::now();
  MultiplyAll(pool, method, products, items);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  if (!race.IsOver()) race.Record(method, bytes / seconds.count());
}

// Each result has its fields in `formats`. Its operands are its weights, then any block scales and any row scales.
ffi::Error GroupedMatmul(ffi::ThreadPool pool, ffi::BufferR2<ffi::BF16> x, ffi::BufferR1<ffi::S32> sizes,
                         ffi::BufferR0<ffi::S32> layer_index, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         int64_t depth, ffi::Span<const int64_t> formats, int64_t instruction_set) {
  const int64_t rows = x.dimensions()[0], x_stride = x.dimensions()[1];
  const int64_t groups = sizes.element_count(), layer = *layer_index.typed_data();
  const Multiplier& isa = *kMultipliers[instruction_set];
  const int64_t widened_row_bytes = std::max<int64_t>(x_stride, 1) * sizeof(float);
  const int64_t most_rows = isa.widen ? std::max(kWidenedBytes / widened_row_bytes, kLeastWidenedRows) : rows;

  std::vector<Product> products;
  int64_t items = 0, bytes = 0, rows_used = 0;
  for (size_t i = 0, operand = 0; i < results.size(); i++) {
    const int64_t* fields = &formats[kFormatFields * i];
    const Code code = static_cast<Code>(fields[0]);
    const int64_t height = fields[1], width = fields[2], row_scale_count = fields[3];
    auto codes = operands.get<ffi::AnyBuffer>(operand++);
    auto scales = height ? operands.get<ffi::AnyBuffer>(operand++) : codes;
    auto row_scales = row_scale_count ? operands.get<ffi::AnyBuffer>(operand++) : codes;
    auto result = results.get<ffi::BufferR2<ffi::F32>>(i);
    if (!codes.has_value() || !scales.has_value() || !row_scales.has_value() || !result.has_value()) {
      return ffi::Error::InvalidArgument("wrong operand types");
    }
    const int64_t columns = (*result)->dimensions()[1], scale_bytes = ffi::ByteWidth(scales->element_type());
    const int64_t matrix_bytes = code == kBfloat16 ? 2 * columns * depth : columns * depth / WeightsPerByte(code);
    const int64_t blocks = height ? (columns + height - 1) / height * ((depth + width - 1) / width) : 0;
    const int64_t grid_bytes = blocks * scale_bytes, row_scale_bytes = row_scale_count * sizeof(float);
    const size_t matrices = (layer + 1) * groups;
    if (x_stride % kInputAlignment || x_stride < depth || (*result)->dimensions()[0] != rows || layer < 0 ||
        matrices * matrix_bytes > codes->size_bytes() || matrices * grid_bytes > scales->size_bytes() ||
        matrices * row_scale_bytes > row_scales->size_bytes() || (row_scale_count > 1 && row_scale_count != columns)) {
      return ffi::Error::InvalidArgument("wrong shape, or layer out of range");
    }
    float* y = (*result)->typed_data();
    int64_t row = 0;
    for (int64_t group = 0; group < groups; group++) {
      const int64_t size = sizes.typed_data()[group], matrix = layer * groups + group;
      if (size < 0 || size > rows - row) return ffi::Error::InvalidArgument("group sizes exceed the rows");
      if (size == 0) continue;
      const auto at = [](const ffi::AnyBuffer& buffer, int64_t byte) {
        return static_cast<const uint8_t*>(buffer.untyped_data()) + byte;
      };
      const uint8_t* own_scales = height ? at(*scales, matrix * grid_bytes) : nullptr;
      const uint8_t* own_row_scales = row_scale_count ? at(*row_scales, matrix * row_scale_bytes) : nullptr;
      const Packing packing{code, at(*codes, matrix * matrix_bytes), own_scales, scale_bytes,
                            height ? height : 1, height ? width : depth};
      const int64_t parts = (size + most_rows - 1) / most_rows;
      for (int64_t part = 0; part < parts; part++) {
        const int64_t first = row + size * part / parts, count = row + size * (part + 1) / parts - first;
        const Block whole{x.typed_data() + first * x_stride, nullptr, y + first * columns, count, columns, depth,
                          x_stride, columns};
        products.push_back({whole, packing, reinterpret_cast<const float*>(own_row_scales), row_scale_count > 1, items});
        items += (columns + kBlockColumns - 1) / kBlockColumns;
      }
      bytes += matrix_bytes;
      rows_used += size;
      row += size;
    }
    std::fill(y + row * columns, y + rows * columns, 0.0f);
  }

  const int64_t count = products.size();
  if (bytes >= Race::kLeastBytes && rows_used <= count * isa.rows_in_pass) {
    Stream(pool, RaceFor(instruction_set, products[0].packing.code, rows_used == count), products, items, bytes);
  } else {
    MultiplyAll(pool, {&isa, kNeighbours}, products, items);
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moemesh

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(moemesh_grouped_matmul, moemesh::GroupedMatmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::BF16>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("depth")
                                  .Attr<ffi::Span<const int64_t>>("formats")
                                  .Attr<int64_t>("instruction_set"));

#pragma GCC visibility pop
