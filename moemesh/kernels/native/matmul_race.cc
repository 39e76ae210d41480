#include "matmul_race.h"

#include <algorithm>

namespace moemesh {
namespace {

constexpr size_t kTurns = 255;  // for each entrant, which takes a few steps of a model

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

Race::Race(const Multiplier& own, std::vector<const Multiplier*> rivals) : entrants_{{&own, {}}} {
  for (const Multiplier* rival : rivals) {
    if (Sample(*rival) == Sample(own)) entrants_.push_back({rival, {}});
  }
  if (entrants_.size() == 1) winner_ = &own;
}

const Multiplier& Race::Next() {
  if (IsOver()) return *winner_;
  const std::lock_guard lock(mutex_);
  return *entrants_[random_() % entrants_.size()].multiplier;
}

void Race::Record(const Multiplier& multiplier, double bytes_per_second) {
  const std::lock_guard lock(mutex_);
  bool all_have_run = true;
  for (Entrant& entrant : entrants_) {
    if (entrant.multiplier == &multiplier) entrant.rates.push_back(bytes_per_second);
    all_have_run &= entrant.rates.size() >= kTurns;
  }
  if (!all_have_run) return;
  const auto is_slower = [](const Entrant& a, const Entrant& b) { return Median(a.rates) < Median(b.rates); };
  winner_ = std::max_element(entrants_.begin(), entrants_.end(), is_slower)->multiplier;
}

}  // namespace moemesh
