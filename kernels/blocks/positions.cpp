#include "blocks/positions.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

namespace seqserve {

std::shared_ptr<const std::vector<float>> rotary_turns(size_t head_width, float base,
                                                       size_t positions) {
  static std::mutex mutex;
  static std::map<std::pair<size_t, float>, std::shared_ptr<const std::vector<float>>> tables;
  const std::lock_guard lock(mutex);
  auto& table = tables[{head_width, base}];
  const size_t known = table ? table->size() / head_width : 0;
  if (table && known >= positions) return table;

  // Runs in flight keep the old table. Each entry depends on its position alone.
  positions = std::max(positions, 2 * known);
  auto turns = std::make_shared<std::vector<float>>(positions * head_width);
  const size_t half = head_width / 2;
  for (size_t i = 0; i < half; ++i) {
    const double rate = std::pow(double(base), -double(i) / double(half));
    for (size_t position = 0; position < positions; ++position) {
      (*turns)[position * head_width + i] = float(std::cos(double(position) * rate));
      (*turns)[position * head_width + half + i] = float(std::sin(double(position) * rate));
    }
  }
  return table = std::move(turns);
}

std::vector<float> mirror_bias(const float* by_distance, size_t heads, size_t reach) {
  const auto limit = ptrdiff_t(reach), side = ptrdiff_t(reach + kBiasMargin);
  std::vector<float> table;
  for (size_t head = 0; head < heads; ++head) {
    const float* centre = by_distance + head * (2 * reach + 1) + reach;
    for (ptrdiff_t offset = -side; offset <= side; ++offset) {
      table.push_back(centre[std::clamp(-offset, -limit, limit)] * kLog2E);
    }
  }
  return table;
}

}  // namespace seqserve
