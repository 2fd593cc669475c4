// Judges several channels together: whether they still move with each other, and whether they
// are still as they were in a healthy reference.
#pragma once

#include <utility>

#include "anomalies/channel.h"

namespace seqserve::anomalies {

constexpr size_t kGroupChannels = 32;

// The running mean and covariance of a vector, in numbers that the caller keeps.
class Moments {
 public:
  static constexpr size_t size(size_t n) { return 1 + 2 * n + 2 * n * n; }

  Moments(double* kept, size_t n)
      : count(*kept),
        mean(kept + 1),
        n_(n),
        spread_(mean + n),
        covariance_(spread_ + n),
        precision_(covariance_ + n * n) {}

  void add(const double* x, double least_rate) {
    const double rate = std::max(1 / ++count, least_rate);
    double gaps[kGroupChannels];
    for (size_t i = 0; i < n_; ++i) gaps[i] = x[i] - mean[i], mean[i] += rate * gaps[i];
    for (size_t i = 0; i < n_; ++i) {
      for (size_t j = 0; j < n_; ++j) {
        double& cell = covariance_[i * n_ + j];
        cell = (1 - rate) * (cell + rate * gaps[i] * gaps[j]);
      }
    }
  }

  // Inverts the correlations, with `slack` added to their diagonal, by Gauss and Jordan's method.
  void fit(const double* slack) {
    double* const p = precision_;
    for (size_t i = 0; i < n_; ++i)
      spread_[i] = variance(i) > square(kTiny) ? std::sqrt(variance(i)) : 0;
    for (size_t i = 0; i < n_; ++i) {
      for (size_t j = 0; j < n_; ++j) {
        const double unit = spread_[i] * spread_[j];
        p[i * n_ + j] = i == j ? 1 + slack[i] : unit ? covariance_[i * n_ + j] / unit : 0;
      }
    }
    for (size_t k = 0; k < n_; ++k) {
      const double inverse = 1 / p[k * n_ + k];
      p[k * n_ + k] = 1;
      for (size_t j = 0; j < n_; ++j) p[k * n_ + j] *= inverse;
      for (size_t i = 0; i < n_; ++i) {
        if (i == k) continue;
        const double factor = std::exchange(p[i * n_ + k], 0);
        for (size_t j = 0; j < n_; ++j) p[i * n_ + j] -= factor * p[k * n_ + j];
      }
    }
  }

  // The squared Mahalanobis distance of `x`. Each of `residuals` is how far a channel is from
  // what the others suggest, in standard deviations of that.
  double measure(const double* x, double* residuals) const {
    double z[kGroupChannels], distance = 0;
    for (size_t i = 0; i < n_; ++i)
      z[i] = spread_[i] ? clip((x[i] - mean[i]) / spread_[i], 1e50) : 0;
    for (size_t i = 0; i < n_; ++i) {
      double pull = 0;
      for (size_t j = 0; j < n_; ++j) pull += precision_[i * n_ + j] * z[j];
      distance += pull * z[i], residuals[i] = pull ? pull / std::sqrt(precision(i)) : 0;
    }
    return distance;
  }

  double variance(size_t i) const { return covariance_[i * n_ + i]; }
  // 1 over the share of a channel's variance that the others do not explain.
  double precision(size_t i) const { return precision_[i * n_ + i]; }
  double in_own_units(size_t i, double residual) const {
    return residual * spread_[i] / std::sqrt(precision(i));
  }

  double& count;
  double* const mean;

 private:
  const size_t n_;
  double *const spread_, *const covariance_, *const precision_;
};

class Group {
  struct Kept {
    Tail tail;
    double judged, held;  // steps that were coupled, and flagged ones in a row
  };
  static constexpr size_t kFixed = sizeof(Kept) / sizeof(double);

 public:
  struct Finding {
    double surprise = 0;
    size_t channel = 0;
    double error = 0;  // of that channel
    Kind kind = kShape;
  };

  static constexpr size_t size(size_t n) { return kFixed + 6 * n + 2 * Moments::size(n); }

  Group(double* kept, size_t n)
      : kept_(*reinterpret_cast<Kept*>(kept)),
        n_(n),
        smooth_(kept + kFixed),
        last_(smooth_ + n),
        jitter_(last_ + n),
        swings_(jitter_ + n),
        blame_(swings_ + n),
        strain_(blame_ + n),
        raw_(strain_ + n, n),
        slow_(strain_ + n + Moments::size(n), n) {}

  // `healthy` counts the rows of the reference from this one on. `verdicts` are the channels'.
  Finding read(const Verdict* verdicts, bool has_reference, double healthy, double hold) {
    if (n_ == 1 && !has_reference) return {};
    double x[kGroupChannels];
    bool whole = true, calm = true;
    for (size_t i = 0; i < n_; ++i) {
      if (verdicts[i].relearnt && (!has_reference || healthy > 0)) {
        std::fill_n(reinterpret_cast<double*>(&kept_), size(n_), 0);
      }
      x[i] = verdicts[i].signal, whole &= !std::isnan(x[i]),
      calm &= !(verdicts[i].surprise > kPage);
    }
    Finding found = whole && n_ > 1 ? judge_coupling(x, verdicts, calm) : Finding{};
    if (has_reference && healthy <= 0) {
      const Finding drift = judge_drift(x);
      return drift.surprise > found.surprise ? drift : found;
    }
    // Without a reference, a new way of moving together becomes the usual one.
    kept_.held = found.surprise > kPage ? kept_.held + 1 : std::max(kept_.held - 1, 0.0);
    if (kept_.held > hold && !has_reference) {
      std::fill_n(reinterpret_cast<double*>(&kept_), size(n_), 0);
    } else if (whole && (has_reference || (calm && found.surprise < kPage))) {
      learn(x, has_reference);
    }
    return found;
  }

 private:
  static constexpr double kSmoothing = 0.1, kLeastRate = 1.0 / 2048;
  // The precision of a channel that the others explain. One that has seldom swung needs more.
  static constexpr double kCoupled = 3, kSurelyCoupled = 8;

  void learn(const double* x, bool has_reference) {
    raw_.add(x, has_reference ? 0 : kLeastRate);
    if (std::fmod(raw_.count, 16) == 0) {
      double slack[kGroupChannels] = {};
      std::fill_n(slack, n_, 1e-4);
      raw_.fit(slack);
    }
    const double rate = std::max(kSmoothing, 1 / raw_.count);
    for (size_t i = 0; i < n_; ++i) {
      smooth_[i] += rate * (x[i] - smooth_[i]);
      // An even count of swings waits for a high value, and an odd one for a low value.
      const double gap = (x[i] - raw_.mean[i]) * (std::fmod(swings_[i], 2) ? -1 : 1);
      swings_[i] += raw_.count > 32 && gap > std::sqrt(raw_.variance(i));
    }
    if (has_reference && raw_.count > 4) slow_.add(smooth_, 0);
  }

  // How far one channel has left what the others say of it.
  Finding judge_coupling(const double* x, const Verdict* verdicts, bool calm) {
    if (raw_.count < 32 + 2 * n_) return {};
    double residuals[kGroupChannels] = {}, worst = 0, most_blame = -1;
    const double distance = raw_.measure(x, residuals);
    Finding found;
    for (size_t i = 0; i < n_; ++i) {
      // Two channels that wander can agree by chance. Their residual then wanders too.
      const double move =
          std::min(square(residuals[i] - std::exchange(last_[i], residuals[i])), 9.0);
      if (!kept_.held)
        jitter_[i] += std::max(1 / (raw_.count - 31 - 2 * n_), 1.0 / 64) * (move - jitter_[i]);
      const bool coupled = raw_.precision(i) >= (swings_[i] >= 20 ? kCoupled : kSurelyCoupled);
      // The fit says less of a channel while the others are far from where it was made.
      const double leverage = std::max(distance - square(residuals[i]) - n_, 0.0) / (2.0 * n_);
      const double trust = coupled * std::clamp(2 * jitter_[i] - 1, 0.0, 1.0) / (1 + leverage);
      // A spike has been reported by its channel, and must not linger here.
      const double strain = trust * square(residuals[i]);
      const double now = strain_[i] + (strain - strain_[i]) / 4;
      strain_[i] = std::min(now, calm ? 36 : std::max(strain_[i], 4.0));
      worst = std::max(worst, now);
      // Of two channels that disagree, the one that surprised its own tracker is to blame.
      blame_[i] +=
          ((verdicts[i].surprise > 0 ? std::min(verdicts[i].surprise, 20.0) : 0) - blame_[i]) / 16;
      const double blame = now * (1 + blame_[i]);
      if (blame > most_blame) most_blame = blame, found.channel = i;
    }
    if (!worst) return {};
    const double size = 1.4 * std::sqrt(worst), surprise = kept_.tail.surprise(size);
    const bool settled = ++kept_.judged > 32;
    if (!settled || surprise < kPage) kept_.tail.add(size);
    found.surprise = settled && surprise > kRare ? surprise : 0;
    found.error = raw_.in_own_units(found.channel, residuals[found.channel]);
    return found;
  }

  // Hotelling's distance of the smoothed channels from the reference.
  Finding judge_drift(const double* x) {
    if (slow_.count < 2) return {};
    if (!slow_.precision(0)) {
      // A channel that drifted within the reference will drift further, and still be healthy.
      double slack[kGroupChannels] = {};
      for (size_t i = 0; i < n_; ++i) {
        const double slow_share =
            std::min(slow_.variance(i) / (raw_.variance(i) + kTiny * kTiny), 1.0);
        slack[i] = 0.01 + 10 * std::pow(slow_share, 4);
      }
      slow_.fit(slack);
    }
    for (size_t i = 0; i < n_; ++i) {
      // No one step counts for more than a few deviations, or a spike would linger.
      const double gap = (std::isnan(x[i]) ? slow_.mean[i] : x[i]) - slow_.mean[i];
      const double limit = 4 * std::sqrt(raw_.variance(i));
      smooth_[i] += kSmoothing * (slow_.mean[i] + clip(gap, limit) - smooth_[i]);
    }
    double residuals[kGroupChannels];
    const double distance = slow_.measure(smooth_, residuals);
    // The chi-squared quantile (Wilson and Hilferty), widened for a short reference.
    const double v = 2.0 / (9 * n_), quantile = n_ * std::pow(1 - v + 3.72 * std::sqrt(v), 3);
    const double share = distance / (quantile * (1 + 15.0 * (n_ + 2) / slow_.count));
    const auto smaller = [](double a, double b) { return std::abs(a) < std::abs(b); };
    const size_t cause = std::max_element(residuals, residuals + n_, smaller) - residuals;
    const double value = std::isnan(x[cause]) ? smooth_[cause] : x[cause];
    const double expected = smooth_[cause] - slow_.in_own_units(cause, residuals[cause]);
    return {share < 1 ? kPage * square(share) : kPage + 3 * std::log(share), cause,
            value - expected, kShift};
  }

  Kept& kept_;
  const size_t n_;
  // For each channel: its smoothed signal, its last residual, the mean square of that residual's
  // changes, its swings between high and low, its recent surprise, and its residual's mean square.
  double *const smooth_, *const last_, *const jitter_, *const swings_, *const blame_,
                                                                           *const strain_;
  Moments raw_, slow_;  // of the signals, and of `smooth_`
};

}  // namespace seqserve::anomalies
