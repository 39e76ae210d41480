// How the threads share out the tiles of attention. Only attention.cc includes it.
#pragma once
#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "attention.h"
#include "parallel.h"

namespace moemesh {

class AttentionWork {
 public:
  AttentionWork(const Attender& attender, int64_t threads) : attender_(attender), threads_(threads) {}

  // Takes all rows of a sequence, as one tile at its first KV head.
  void Add(const QueryTile& sequence) {
    sequences_.push_back(sequence);
    segments_ += SegmentCount(sequence);
  }

  void Run(xla::ffi::ThreadPool& pool) {
    for (const QueryTile& sequence : sequences_) Cut(sequence);
    const std::unique_ptr<Line[]> shared(new Line[shared_size_ / 16]);
    std::vector<std::atomic<int64_t>> finished(tiles_.size());  // the segments of each tile that is shared

    // Each thread works through a range of its own, since a segment fetches the start of the next. Then it helps.
    const int64_t count = jobs_.size(), ranges = std::min(threads_, count);
    std::vector<Cursor> cursors(ranges);
    ParallelFor(pool, ranges, [&](int64_t own) {
      for (int64_t turn = 0; turn < ranges; turn++) {
        const int64_t range = (own + turn) % ranges;
        const int64_t first = count * range / ranges, stop = count * (range + 1) / ranges;
        for (int64_t index; (index = first + cursors[range].taken++) < stop;) {
          Do(jobs_[index], reinterpret_cast<float*>(shared.get()), finished[jobs_[index].tile]);
        }
      }
    });
  }

 private:
  static constexpr int64_t kWhole = -1;
  static constexpr int64_t kMaxSpanBytes = 2048;  // at one position, so that two blocks fit the second cache

  struct alignas(64) Line {
    float values[16];
  };
  struct alignas(64) Cursor {
    std::atomic<int64_t> taken{0};
  };
  struct Tile {
    QueryTile queries;
    const Attender* by_segments;  // null for a tile with many rows
    int64_t shared_offset;        // of its segments' sums, if threads share it
  };
  struct Job {
    int64_t tile, segment;  // or `kWhole`
  };

  // The instruction set in which a sequence's rows are few and its entries whole vectors, if there is one.
  const Attender* BySegments(const QueryTile& sequence) const {
    for (const Attender* attender : {&attender_, &kAvx2Attender}) {
      if (sequence.rows <= attender->lanes && HasWholeVectors(sequence, *attender)) return attender;
    }
    return nullptr;
  }

  // Memory is quickest to read in whole pages. So threads share a long context by its segments, and by its KV heads
  // only if the batch has too few of those.
  void Cut(const QueryTile& sequence) {
    const Attender* by_segments = BySegments(sequence);
    const int64_t entry_bytes = sequence.entry_width * sequence.item_bytes, segments = SegmentCount(sequence);
    const bool is_shared = by_segments && segments > 1 && segments * 4 * threads_ > segments_;
    int64_t span = 1;
    if (by_segments) {
      const int64_t parts = segments_ < 2 * threads_ ? threads_ : 1;
      span = std::min({sequence.kv_heads / parts, kMaxTileRows / sequence.rows, kMaxSpanBytes / entry_bytes});
      span = std::max<int64_t>(span, 1);
    }

    for (int64_t kv_head = 0; kv_head < sequence.kv_heads; kv_head += span) {
      QueryTile tile = sequence;
      tile.span = std::min(span, sequence.kv_heads - kv_head);
      tile.queries += kv_head * tile.heads * tile.key_width;
      tile.results += kv_head * tile.heads * tile.value_width;
      tile.log_sums += kv_head * tile.heads;
      if (tile.sinks) tile.sinks += kv_head * tile.heads;
      tile.entries += kv_head * entry_bytes;
      for (; tile.first_row < sequence.rows; tile.first_row += kMaxTileRows) {
        tile.rows = std::min(kMaxTileRows, sequence.rows - tile.first_row);
        const int64_t index = tiles_.size();
        tiles_.push_back({tile, by_segments, shared_size_});
        if (is_shared) {
          for (int64_t segment = 0; segment < segments; segment++) jobs_.push_back({index, segment});
          shared_size_ += segments * SumsSize(tile);
        } else {
          jobs_.push_back({index, kWhole});
        }
      }
    }
  }

  void Do(const Job& job, float* shared, std::atomic<int64_t>& finished) const {
    const auto& [tile, by_segments, shared_offset] = tiles_[job.tile];
    if (!by_segments) return attender_.attend(tile, ThreadScratch<float>(ScratchSize(tile)));

    const int64_t segments = SegmentCount(tile), size = SumsSize(tile);
    if (job.segment == kWhole) {
      float* sums = ThreadScratch<float>(segments * size);
      for (int64_t n = 0; n < segments; n++) by_segments->attend_segment(tile, n, sums + n * size);
      return by_segments->merge_segments(tile, sums);
    }
    float* sums = shared + shared_offset;
    by_segments->attend_segment(tile, job.segment, sums + job.segment * size);
    if (++finished == segments) by_segments->merge_segments(tile, sums);
  }

  const Attender& attender_;
  const int64_t threads_;
  std::vector<QueryTile> sequences_;
  std::vector<Tile> tiles_;
  std::vector<Job> jobs_;
  int64_t segments_ = 0;     // of all sequences
  int64_t shared_size_ = 0;  // in floats
};

}  // namespace moemesh
