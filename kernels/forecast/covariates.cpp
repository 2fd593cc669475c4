#include "forecast/covariates.h"

namespace seqserve::forecast {
namespace {

constexpr double kLargestScore = 1e6, kLeastSpread = 1e-6, kRidge = 0.05, kLeastVariance = 1e-7;
constexpr double kLeftoverDecay = 0.85, kLogNumber = -2, kLeastRatio = 1e-6;
constexpr size_t kLevelKind = 2;

double known(double x) { return x == x ? x : 0.0; }

// Of one track [steps], with 0 in the holes. A step of the horizon is compared with the newest past
// cycle.
void changes(const double* x, size_t context, size_t steps, size_t season, double* change) {
  for (size_t t = 0; t < steps; ++t) {
    const size_t lag = t < context ? season : ((t - context) / season + 1) * season;
    change[t] = t < lag ? 0 : known(x[t] - x[t - lag]);
  }
}

void distances(const double* x, size_t context, size_t steps, size_t season, double* distance) {
  for (size_t first = 0; first < std::min(season, steps); ++first) {
    double total = 0, count = 0;
    for (size_t t = first; t < context; t += season) total += known(x[t]), count += x[t] == x[t];
    const double mean = total / std::max(count, 1.0);
    for (size_t t = first; t < steps; t += season) distance[t] = known(x[t] - mean);
  }
}

// Solves a x = b in place of b, by Cholesky. Reads and overwrites the lower triangle of a [n][n].
void solve(double* a, double* b, size_t n) {
  for (size_t i = 0; i < n; ++i) {
    double* row = a + i * n;
    for (size_t j = 0; j <= i; ++j) {
      const double* other = a + j * n;
      const double rest = row[j] - sum(j, [&](size_t k) { return row[k] * other[k]; });
      row[j] = j < i ? rest / other[j] : std::sqrt(rest);
    }
    b[i] = (b[i] - sum(i, [&](size_t k) { return row[k] * b[k]; })) / row[i];
  }
  for (size_t i = n; i-- > 0;) {
    b[i] /= a[i * n + i];
    for (size_t k = 0; k < i; ++k) b[k] -= a[i * n + k] * b[i];
  }
}

}  // namespace

void Track::encode(double* values, size_t steps) const {
  for (size_t t = 0; t < steps; ++t) {
    const double x = values[t];
    const double distance =
        category == kLogNumber ? mean * std::log(std::max(x / mean, kLeastRatio)) : x - mean;
    const double score = category < 0 ? distance / deviation : double(x == category);
    values[t] = x == x ? double(float(limited(score, kLargestScore))) : x;
  }
}

void write_features(const double* tracks, size_t width, size_t stride, size_t context,
                    size_t horizon, float* past, size_t past_stride, float* ahead,
                    size_t ahead_stride) {
  for (size_t track = 0; track < width; ++track) {
    const double* x = tracks + track * stride;
    const Moments own(x, context);
    const double scale = own.spread > kLeastSpread ? 1 / own.spread : 1;
    const auto write = [&](double value, float* out) {
      out[track] = limited(float(known(value)), kLimit / 2);
      out[width + track] = limited(float(known((value - own.centre) * scale)), kLimit / 2);
      out[2 * width + track] = value != value;
    };
    for (size_t t = 0; t < context; ++t) write(x[t], past + t * past_stride);
    for (size_t h = 0; h < horizon; ++h) write(x[context + h], ahead + h * ahead_stride);
  }
}

Regressions::Regressions(size_t width, size_t context, size_t horizon, bool with_level)
    : width_(width),
      context_(context),
      horizon_(horizon),
      kinds_(kSeasonalRegressions + with_level),
      causes_(kinds_ * width * (context + horizon)) {}

// Writes [kinds][stride].
void Regressions::surprises(const double* x, size_t steps, double* out, size_t stride) const {
  changes(x, context_, steps, season_, out);
  distances(x, context_, steps, season_, out + stride);
  if (kinds_ > kLevelKind) distances(x, context_, steps, 1, out + kLevelKind * stride);
}

double Regressions::leftover(const double* target, const double* effect,
                             const double* slopes) const {
  const size_t steps = context_ + horizon_;
  const double* causes = &causes_[kLevelKind * width_ * steps];
  double total = 0, weights = 0;
  for (size_t t = 0; t < context_; ++t) {
    total *= kLeftoverDecay, weights *= kLeftoverDecay;
    if (std::isnan(target[t])) continue;
    total += effect[t] - sum(width_, [&](size_t i) { return slopes[i] * causes[i * steps + t]; });
    weights += 1;
  }
  return total / (weights + 1);
}

void Regressions::read(const double* tracks, size_t season) {
  const size_t steps = context_ + horizon_;
  season_ = season;
  for (size_t at = 0; at < width_ * steps; at += steps) {
    surprises(tracks + at, steps, &causes_[at], width_ * steps);
  }
}

void Regressions::write(const double* target, float* out, size_t stride) const {
  const size_t steps = context_ + horizon_;
  const ScratchArray<double> memory((kinds_ + 1) * context_ + (width_ + 1) * width_);
  double *effects = memory.data(), *used = effects + kinds_ * context_;
  double *slopes = used + context_, *gram = slopes + width_;
  surprises(target, context_, effects, context_);
  for (size_t kind = 0; kind < kinds_; ++kind) {
    const double* causes = &causes_[kind * width_ * steps];
    const auto dot = [&](const double* other) {
      return sum(context_, [&](size_t t) { return used[t] * other[t]; });
    };
    for (size_t i = 0; i < width_; ++i) {
      const double* cause = causes + i * steps;
      for (size_t t = 0; t < context_; ++t) used[t] = target[t] == target[t] ? cause[t] : 0.0;
      for (size_t j = 0; j < i; ++j) gram[i * width_ + j] = dot(causes + j * steps);
      gram[i * width_ + i] = dot(cause) * (1 + kRidge) + kLeastVariance;
      slopes[i] = dot(effects + kind * context_);
    }
    solve(gram, slopes, width_);
    for (size_t h = 0; h < horizon_; ++h) {
      const double* ahead = causes + context_ + h;
      const double fitted = sum(width_, [&](size_t i) { return slopes[i] * ahead[i * steps]; });
      out[h * stride + kind] = limited(float(fitted), kLimit);
    }
  }
  if (kinds_ <= kLevelKind) return;
  const auto level = float(leftover(target, effects + kLevelKind * context_, slopes));
  for (size_t h = 0; h < horizon_; ++h) out[h * stride + kinds_] = limited(level, kLimit);
}

}  // namespace seqserve::forecast
