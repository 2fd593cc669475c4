// Joins the model's forecast of a block of steps with the tracker's, and weighs each step's error.
#pragma once

#include "anomalies/tracker.h"

namespace seqserve::anomalies {

struct Verdict {
  double expected;
  double reach;    // from there to either edge of the band
  double chance;   // of an error this large
  double novelty;  // the tracker's, unless the model saw the step coming
};

// Student's t with these degrees of freedom as a standard normal score, and back (Wallace, 1959).
inline double normal_score(double t, double degrees) {
  return std::sqrt((degrees - 0.5) * std::log1p(square(t) / degrees));
}
inline double student_score(double normal, double degrees) {
  return std::sqrt(degrees * std::expm1(square(normal) / (degrees - 0.5)));
}

// Its sums are in units of the tracker's scale, over the block's steps so far.
class Judge {
 public:
  // The band ends at the normal score `edge`.
  explicit Judge(double edge) : edge_(edge) {}

  // `forecast` is NaN where the model gave none.
  Verdict read(const Step& step, double forecast) {
    if (std::isnan(step.scale)) return {NAN, NAN, NAN, 0};
    // The block's newest errors correct the forecast, if that has helped so far.
    const int best = corrections_.best();
    const double correction = corrections_.levels[best];
    double gap = (forecast + correction - step.expected) / step.scale;
    if (!std::isfinite(gap)) gap = 0, forecast = NAN;
    gap = clip(gap, kFarthest);

    // The model's weight is a regression of the tracker's errors on the gaps between the two.
    const double weight = std::clamp(agreement_ / gaps_, 0.0, 1.0);
    const double doubt = 1 + square(gap) / gaps_;  // while the weight is uncertain
    const double variance = doubt * joint_errors_ / own_errors_;
    const double scale = step.scale * std::sqrt(variance);
    const double expected = step.expected + weight * gap * step.scale;
    const double reach = std::max(scale * student_score(edge_, step.degrees), step.usual);
    if (std::isnan(step.value)) return {expected, reach, NAN, 0};

    const double own = step.error / step.scale;
    double joint = own - weight * gap;
    const bool returned = step.jumped && std::abs(own) < kOutlier;
    if (returned && std::abs(own) < std::abs(joint)) joint = own;
    const double score = normal_score(joint / std::sqrt(variance), step.degrees);
    const bool foreseen = std::abs(own) > kOutlier && std::abs(own - gap) < kForeseen;

    if (std::min(std::abs(own), std::abs(own - gap)) < kOutlier && !step.jumped) {
      agreement_ += own * gap, gaps_ += square(gap);
      own_errors_ += square(clip(own, kOutlier));
      joint_errors_ += square(clip(joint, kOutlier)) / doubt;
    }
    if (!std::isnan(forecast)) correct(step, step.value - forecast, correction, foreseen);
    const double chance = std::max(std::erfc(score / std::sqrt(2.0)), step.common);
    return {expected, reach, chance, foreseen ? 0 : step.novelty};
  }

 private:
  static constexpr double kForeseen = 2, kFarthest = 1e12;

  void correct(const Step& step, double error, double correction, bool foreseen) {
    corrections_.add_losses(error, kOutlier * step.scale);
    if (step.jumped && !foreseen) {
      corrections_.jump_to(error);
    } else if (std::abs(error - correction) < kOutlier * step.scale ||
               std::abs(step.error) < kOutlier * step.scale) {
      corrections_.follow(error, 0);
    }
  }

  const double edge_;
  Smoothers corrections_;
  double agreement_ = 2, gaps_ = 4;             // before any step, the weight is a half
  double own_errors_ = 12, joint_errors_ = 12;  // and the two are equally good
};

}  // namespace seqserve::anomalies
