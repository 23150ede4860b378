// Calls the maths of csrc/common from device code, to prove that a CUDA back end can share it.
#include "common/half.h"
#include "common/optimizers.h"
#include "common/working_set.h"

using namespace dynemb;

__global__ void use_everything(Shard shard, Update update, int64_t key, float* out) {
  const int64_t row = shard.index.find(key, shard.index.home(key));
  float* state = shard.state.at<float>(row);
  float weight = initial_value<true>(shard.init, row_seed(shard.init, key), threadIdx.x);
  weight = adam(update, weight, out[0], state[0], state[1]);
  weight = adagrad(update, weight, out[1], state[2]);
  weight = descend(update, weight, out[2], row_wise_rate(update, out[3], state[3]));
  out[owner_of(key, 8)] =
      to_float(round_stochastically<Float16>(weight, 1)) + to_float(round_to<BFloat16>(weight));
}
