#include "classical/methods.h"

namespace seqserve::classical {

SEQSERVE_WIDE void Methods::fit(const Window& window, size_t season, size_t origins) {
  seasonal.fit(window, season);
  high_ = window.high;
  for (size_t age = 0; age < window.size; age += 4) {
    const Quad y = seasonal.remove(load(window.x + age), load(seasonal.effect + age)) - high_;
    store(adjusted + age, where(load(window.known + age) > 0, y));
  }
  store(adjusted + round_up(window.size, 4), kZeros);
  slope_ = fit_slope(adjusted, window);
  for (size_t age = 0; age < window.size; age += 4) {
    store(adjusted + age, load(adjusted + age) + slope_ * places_from(age));
  }
  smooth.fit(adjusted, window, origins);
}

}  // namespace seqserve::classical
