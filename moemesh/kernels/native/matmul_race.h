// Finds the quickest way to stream weights past a few rows, by timing real calls.
//
// Memory bounds those calls, and processors differ in what reads it fastest: on Zen 4, AVX2 beats AVX-512 BF16, and on
// Ice Lake four streams beat one. Only methods that give the same bits take part, so the winner changes no result.
#pragma once
#include <atomic>
#include <mutex>
#include <random>
#include <vector>

#include "matmul.h"

namespace moemesh {

struct Method {
  const Multiplier* isa;
  Reading reading;
};

class Race {
 public:
  static constexpr int64_t kLeastBytes = 1 << 20;  // smaller calls say little of memory

  // Of the multipliers, it keeps those that add as the first does on this processor.
  explicit Race(const std::vector<const Multiplier*>& multipliers);

  bool IsOver() const { return winner_ != nullptr; }
  const Method& Next();
  void Record(const Method& method, double bytes_per_second);

 private:
  struct Entrant {
    Method method;
    std::vector<double> rates;
  };

  std::mutex mutex_;
  std::vector<Entrant> entrants_;
  std::minstd_rand random_;  // calls repeat in a pattern, so turns in a fixed order could be unfair
  std::atomic<const Method*> winner_{nullptr};
};

}  // namespace moemesh
