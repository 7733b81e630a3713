// Reduces each row of fp32 logits to its record. One block per row.
#include <head.cuh>

// Below this exponent a weight is zero in fp32. Clamping to it keeps 0 * infinity out of the entropy.
#define VANISHING -200.0f

// With z = (logit - peak) / temperature: sum is that of exp(z), and moment that of z exp(z).
struct Mass {
  float peak = -3.4028234e38f, sum = 0.0f, moment = 0.0f;

  __device__ void raise_peak(float to, float temperature) {
    float shift = fmaxf(cool(peak - to, temperature), VANISHING), shrink = exp2f(shift * LOG2_E);
    moment = fmaf(shift, sum, moment) * shrink;
    sum *= shrink;
    peak = to;
  }
};

__device__ inline Normaliser normalise(const float* logits, int vocab, float temperature, float& entropy) {
  Mass mass;
  int best = 0;
  for_row(logits, vocab, [&](int id, float logit) {
    if (logit > mass.peak) {
      mass.raise_peak(logit, temperature);
      best = id;
    }
    float z = cool(logit - mass.peak, temperature), weight = exp2f(z * LOG2_E);
    mass.sum += weight;
    mass.moment = fmaf(weight, fmaxf(z, VANISHING), mass.moment);
  });
  u64 top = block_reduce(key_of(mass.peak, best), Max());
  mass.raise_peak(value_of(top), temperature);
  float sum = block_reduce(mass.sum, Sum()), moment = block_reduce(mass.moment, Sum());
  float log_sum = sum > 0.0f ? logf(sum) : NOT_A_NUMBER;
  entropy = log_sum - moment / sum;
  return {mass.peak, log_sum, id_of(top), 0};
}

// One warp takes the best of the threads' candidates, then rereads only that thread's share for its next one.
// That is exact for any k, and costs k short reads instead of a sort.
__device__ inline void take_top(const float* logits, int vocab, const Normaliser& normaliser, float temperature,
                                u64* candidates, int top, int* ids, float* values) {
  int lane = threadIdx.x;
  for (int taken = 0; taken < top; ++taken) {
    u64 winner = 0, next = 0;
    for (int thread = lane; thread < THREADS; thread += 32) winner = Max()(winner, candidates[thread]);
    winner = warp_reduce(winner, Max());
    int owner = id_of(winner) / 4 % THREADS;
    for_groups(logits, vocab, owner + lane * THREADS, 32 * THREADS, [&](int id, float logit) {
      u64 key = key_of(logprob_of(logit, normaliser, temperature), id);
      if (key < winner && key > next) next = key;
    });
    next = warp_reduce(next, Max());
    if (lane == owner % 32) {  // the only lane that reads this candidate
      candidates[owner] = next;
      ids[taken] = id_of(winner);
      values[taken] = value_of(winner);
    }
  }
}

// With `processed`, the logits are the sampler's, and the record follows the raw one, whose token it scores.
extern "C" __global__ void __launch_bounds__(THREADS)
    logprobs(const float* all_logits, i64 stride, i64 vocab, const HeadRow* rows, const int* chosen_ids, int* records,
             Normaliser* normalisers, i64 processed) {
  __shared__ u64 candidates[THREADS];
  HeadRow row = rows[blockIdx.x];
  if (row.record < 0 || (processed && row.processed_top < 0)) return;
  if (processed) {
    row.target = records[row.record];
    row.record += 4 + 2 * row.top + row.chosen + (row.full ? vocab : 0);
    row.top = row.processed_top;
    row.chosen = 0;
    row.full = FULL_NONE;
  }
  const float* logits = all_logits + blockIdx.x * stride;
  int* top_ids = records + row.record + 4;
  float* top_values = (float*)top_ids + row.top;
  float* chosen = top_values + row.top;
  float* full = chosen + row.chosen;

  float entropy;
  Normaliser normaliser = normalise(logits, vocab, row.temperature, entropy);
  bool sound = normaliser.log_sum == normaliser.log_sum;
  if (!sound) normaliser.best = 0;
  int token = row.target < 0 ? normaliser.best : row.target, above = 0;
  float value = logprob_of(logits[token], normaliser, row.temperature);

  if (sound && (row.target >= 0 || row.top || row.full)) {
    u64 candidate = 0;
    for_row(logits, vocab, [&](int id, float logit) {
      float logprob = logprob_of(logit, normaliser, row.temperature);
      above += logprob > value;
      candidate = Max()(candidate, key_of(logprob, id));
      if (row.full) full[id] = row.full == FULL_LOGITS ? logit : logprob;
    });
    candidates[threadIdx.x] = candidate;
    above = block_reduce(above, Sum());  // its barrier also publishes the candidates
    if (threadIdx.x < 32) take_top(logits, vocab, normaliser, row.temperature, candidates, row.top, top_ids, top_values);
  }
  for (int i = threadIdx.x; i < row.chosen; i += THREADS)
    chosen[i] = logprob_of(logits[chosen_ids[row.chosen_at + i]], normaliser, row.temperature);
  if (threadIdx.x == 0) {
    *(RecordStart*)(records + row.record) = {token, value, above + 1, entropy};
    if (!processed) normalisers[blockIdx.x] = normaliser;
  }
}
