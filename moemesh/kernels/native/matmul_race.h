// Finds the quickest way to stream weights past single rows, by timing real calls.
//
// Memory bounds those calls, and the widest instructions do not always read it fastest: on Zen 4, AVX2 beats AVX-512
// BF16. Only multipliers that give the same bits take part, so the winner changes no result.
#pragma once
#include <atomic>
#include <mutex>
#include <random>
#include <vector>

#include "matmul.h"

namespace moemesh {

class Race {
 public:
  static constexpr int64_t kLeastBytes = 1 << 20;  // smaller calls say little of memory

  // Of the `rivals`, it keeps those that add as `own` does on this processor.
  Race(const Multiplier& own, std::vector<const Multiplier*> rivals);

  bool IsOver() const { return winner_ != nullptr; }
  const Multiplier& Next();
  void Record(const Multiplier& multiplier, double bytes_per_second);

 private:
  struct Entrant {
    const Multiplier* multiplier;
    std::vector<double> rates;
  };

  std::mutex mutex_;
  std::vector<Entrant> entrants_;
  std::minstd_rand random_;  // calls repeat in a pattern, so turns in a fixed order could be unfair
  std::atomic<const Multiplier*> winner_{nullptr};
};

}  // namespace moemesh
