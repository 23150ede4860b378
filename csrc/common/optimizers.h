// The update rules, one element at a time. Each follows torch's formula.
#pragma once

#include <cmath>

#include "common/portability.h"

namespace dynemb {

enum class Rule { kSgd, kAdam, kAdagrad, kRowWiseAdagrad };

// One table's settings for one step.
struct Update {
  Rule rule;
  int64_t time;      // of the table, in steps; it seeds stochastic rounding
  float grad_scale;  // averaging, loss scale and clip, in one factor
  float lr, weight_decay, eps;
  // Adam alone. The constructor works these out in double precision, as torch does.
  float shrink, beta2, one_minus_beta1, one_minus_beta2, step_size, inverse_root_correction;

  Update(Rule rule, int64_t time, double grad_scale, double lr, double weight_decay, double eps,
         double beta1, double beta2, int64_t step)
      : rule(rule),
        time(time),
        grad_scale(grad_scale),
        lr(lr),
        weight_decay(weight_decay),
        eps(eps),
        shrink(1.0 - lr * weight_decay),
        beta2(beta2),
        one_minus_beta1(1.0 - beta1),
        one_minus_beta2(1.0 - beta2),
        step_size(lr / (1.0 - std::pow(beta1, step))),
        inverse_root_correction(1.0 / std::sqrt(1.0 - std::pow(beta2, step))) {}
};

// The gradient that SGD and both Adagrads see: scaled, with L2 decay added.
DYNEMB_INLINE float decayed_gradient(const Update& u, float weight, float sum) {
  return sum * u.grad_scale + u.weight_decay * weight;
}

// SGD, and row-wise Adagrad with the rate of `row_wise_rate`.
DYNEMB_INLINE float descend(const Update& u, float weight, float sum, float rate) {
  return weight - rate * decayed_gradient(u, weight, sum);
}

DYNEMB_INLINE float adam(const Update& u, float weight, float sum, float& mean, float& square) {
  const float g = sum * u.grad_scale;
  mean += u.one_minus_beta1 * (g - mean);
  square = square * u.beta2 + u.one_minus_beta2 * g * g;
  const float denominator = sqrtf(square) * u.inverse_root_correction + u.eps;
  return weight * u.shrink - u.step_size * (mean / denominator);
}

DYNEMB_INLINE float adagrad(const Update& u, float weight, float sum, float& squares) {
  const float g = decayed_gradient(u, weight, sum);
  squares += g * g;
  return weight - u.lr * (g / (sqrtf(squares) + u.eps));
}

// Adds the row's mean squared gradient to its one accumulator, and gives the row's rate.
DYNEMB_INLINE float row_wise_rate(const Update& u, float mean_square, float& squares) {
  squares += mean_square;
  return u.lr / (sqrtf(squares) + u.eps);
}

}  // namespace dynemb
