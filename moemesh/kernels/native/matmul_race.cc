#include "matmul_race.h"

#include <algorithm>

namespace moemesh {
namespace {

constexpr size_t kTurns = 127;  // for each entrant, which takes a few steps of a model

// The products of some random rows, whose sizes vary enough that another order of adding would show.
std::vector<float> Sample(const Multiplier& multiplier) {
  constexpr int64_t kColumns = 16, kDepth = 256;
  std::minstd_rand random;
  std::vector<uint16_t> values((1 + kColumns) * kDepth);
  for (uint16_t& value : values) value = 0x3800 + (random() & 0x8FFF);

  std::vector<float> widened(kDepth), y(kColumns);
  const void* x = values.data();
  if (multiplier.widen) {
    multiplier.widen(values.data(), widened.data(), kDepth);
    x = widened.data();
  }
  multiplier.multiply({x, &values[kDepth], y.data(), 1, kColumns, kDepth, kDepth, kColumns});
  return y;
}

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

Race::Race(const std::vector<const Multiplier*>& multipliers) {
  for (const Multiplier* isa : multipliers) {
    if (Sample(*isa) != Sample(*multipliers[0])) continue;
    for (Reading reading : {kNeighbours, kQuarters}) entrants_.push_back({{isa, reading}, {}});
  }
}

const Method& Race::Next() {
  if (IsOver()) return *winner_;
  const std::lock_guard lock(mutex_);
  return entrants_[random_() % entrants_.size()].method;
}

void Race::Record(const Method& method, double bytes_per_second) {
  const std::lock_guard lock(mutex_);
  bool all_have_run = true;
  for (Entrant& entrant : entrants_) {
    if (&entrant.method == &method) entrant.rates.push_back(bytes_per_second);
    all_have_run &= entrant.rates.size() >= kTurns;
  }
  if (!all_have_run) return;
  const auto is_slower = [](const Entrant& a, const Entrant& b) { return Median(a.rates) < Median(b.rates); };
  winner_ = &std::max_element(entrants_.begin(), entrants_.end(), is_slower)->method;
}

}  // namespace moemesh
