// Routing for a mixture of experts. A layer runs choose_experts, sort_by_expert, the GEMMs, and combine_experts.
//
// A pair is a token and one of its experts: pair number token * EXPERTS_PER_TOKEN + i is the token's i-th best expert.
// The host never reads the routing and no grid depends on it, so the whole layer can be captured in a CUDA graph.
// The rows that pad a step go to no expert.
//
// Defined by the launcher: see `router_defines` in experts.py.
#include <sort_key.cuh>
#include <step.cuh>

constexpr int EXPERTS_PER_LANE = (EXPERTS + 31) / 32;
constexpr int GROUP_SIZE = EXPERTS / GROUPS;

// Otherwise experts are ranked by their logits, which stay apart where their scores would round to one number.
constexpr bool RANKS_BY_SCORE = SELECTION_BIAS || GROUPS > 1;

// One token's router logits. A whole warp makes it, and every lane holds the same values.
struct RouterRow {
  const float* logits;
  float peak = MINUS_INFINITY;
  float sum = 0.0f;  // of the softmax's numerators

  __device__ explicit RouterRow(const float* logits) : logits(logits) {
    bool needs_softmax = !SIGMOID && (RANKS_BY_SCORE || !NORMALISE);
    if (!needs_softmax) return;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += 32) peak = Max()(peak, logit(expert));
    peak = warp_reduce(peak, Max());
    for (int expert = threadIdx.x; expert < EXPERTS; expert += 32) sum += expf(logit(expert) - peak);
    sum = warp_reduce(sum, Sum());
  }

  __device__ float logit(int expert) const { return logits[expert] * __uint_as_float(LOGIT_SCALE_BITS); }

  __device__ float score(int expert) const {
    if (SIGMOID) return 1.0f / (1.0f + expf(-logit(expert)));
    return expf(logit(expert) - peak) / sum;
  }
};

__device__ inline float element(const void* array, bool is_fp32, int index) {
  return is_fp32 ? ((const float*)array)[index] : to_float(((const Scalar*)array)[index]);
}

// Clears the keys of the experts outside the best groups. Of two groups with one score, the earlier is the better.
__device__ inline void keep_best_groups(u64 (&keys)[EXPERTS_PER_LANE]) {
  __shared__ float scores[EXPERTS];
  __shared__ u64 group_keys[GROUPS];
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    int expert = i * 32 + threadIdx.x;
    if (expert < EXPERTS) scores[expert] = value_of(keys[i]);
  }
  __syncthreads();

  for (int group = threadIdx.x; group < GROUPS; group += 32) {
    float best = MINUS_INFINITY;
    float second = MINUS_INFINITY;
    for (int i = 0; i < GROUP_SIZE; ++i) {
      float score = scores[group * GROUP_SIZE + i];
      second = fmaxf(second, fminf(best, score));
      best = fmaxf(best, score);
    }
    group_keys[group] = key_of(best + second, group);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    int expert = i * 32 + threadIdx.x;
    if (expert >= EXPERTS) continue;
    int better_groups = 0;
    for (int group = 0; group < GROUPS; ++group) better_groups += group_keys[group] > group_keys[expert / GROUP_SIZE];
    if (better_groups >= GROUPS_PER_TOKEN) keys[i] = 0;
  }
}

// The routing weights of the chosen experts, before any scale.
__device__ inline void weigh(const RouterRow& row, const int (&ids)[EXPERTS_PER_TOKEN],
                             float (&weights)[EXPERTS_PER_TOKEN]) {
  // A normalised softmax is the softmax of the chosen logits alone, whose sum cannot underflow.
  constexpr bool SOFTMAX_OF_CHOSEN = !SIGMOID && NORMALISE;
  float peak = MINUS_INFINITY;
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_TOKEN; ++i) peak = Max()(peak, row.logit(ids[i]));

  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_TOKEN; ++i) {
    weights[i] = SOFTMAX_OF_CHOSEN ? expf(row.logit(ids[i]) - peak) : row.score(ids[i]);
    sum += weights[i];
  }
  if (!NORMALISE) return;
  if (SIGMOID) sum += 1e-20f;  // every sigmoid may be zero
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_TOKEN; ++i) weights[i] /= sum;
}

// Picks each token's best experts, and computes their routing weights. One warp for each token.
// Of two experts that tie, the one with the lower id is the better.
extern "C" __global__ void choose_experts(const float* router_logits, const void* selection_bias, i64 fp32_bias,
                                          const void* expert_scales, i64 fp32_scales, int* expert_ids,
                                          float* routing_weights) {
  RouterRow row(router_logits + (i64)blockIdx.x * EXPERTS);
  u64 keys[EXPERTS_PER_LANE];  // of the experts lane, lane + 32, and so on; zero for one that cannot be chosen
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    int expert = i * 32 + threadIdx.x;
    keys[i] = 0;
    if (expert >= EXPERTS) continue;
    float rank = RANKS_BY_SCORE ? row.score(expert) : row.logit(expert);
    if (SELECTION_BIAS) rank += element(selection_bias, fp32_bias, expert);
    keys[i] = key_of(rank, expert);
  }
  if (GROUPS > 1) keep_best_groups(keys);

  int ids[EXPERTS_PER_TOKEN];
  u64 last_chosen = 0;
#pragma unroll
  for (int place = 0; place < EXPERTS_PER_TOKEN; ++place) {
    u64 best = 0;
#pragma unroll
    for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
      if (place == 0 || keys[i] < last_chosen) best = Max()(best, keys[i]);
    }
    last_chosen = warp_reduce(best, Max());
    ids[place] = id_of(last_chosen);
  }

  if (threadIdx.x != 0) return;
  float weights[EXPERTS_PER_TOKEN];
  weigh(row, ids, weights);
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_TOKEN; ++i) {
    float weight = weights[i] * __uint_as_float(SCALE_BITS);
    if (EXPERT_SCALES) weight *= element(expert_scales, fp32_scales, ids[i]);
    expert_ids[blockIdx.x * EXPERTS_PER_TOKEN + i] = ids[i];
    routing_weights[blockIdx.x * EXPERTS_PER_TOKEN + i] = weight;
  }
}

// The sum of `value` over the lanes before this one.
__device__ inline int sum_of_earlier_lanes(int value) {
  int lane = threadIdx.x % 32;
  int sum = value;
  for (int offset = 1; offset < 32; offset *= 2) {
    int earlier = __shfl_sync(ALL_LANES, sum, max(lane - offset, 0));
    if (lane >= offset) sum += earlier;
  }
  return sum - value;
}

// Sorts the pairs by expert, and cuts each expert's pairs into runs of at most `max_run_size`. One block does it all.
// The order within an expert varies from launch to launch. That changes no result, since each pair has its own row.
extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    sort_by_expert(const Step* step, const int* expert_ids, i64 max_run_size, i64 max_runs, int* sorted_pairs,
                   ExpertRun* runs) {
  __shared__ u32 counts[EXPERTS];
  __shared__ u32 next_place[EXPERTS];  // in `sorted_pairs`
  __shared__ int first_run[EXPERTS];
  int num_pairs = step->num_tokens * EXPERTS_PER_TOKEN;
  for (int expert = threadIdx.x; expert < EXPERTS; expert += SORT_THREADS) counts[expert] = 0;
  for (int run = threadIdx.x; run < max_runs; run += SORT_THREADS) runs[run].count = 0;
  __syncthreads();

  for (int pair = threadIdx.x; pair < num_pairs; pair += SORT_THREADS) atomicAdd(&counts[expert_ids[pair]], 1u);
  __syncthreads();

  int run_size = max_run_size;
  if (threadIdx.x < 32) {  // each lane lays out a stretch of adjacent experts
    int begin = threadIdx.x * EXPERTS_PER_LANE;
    int end = min(begin + EXPERTS_PER_LANE, EXPERTS);
    int lane_pairs = 0;
    int lane_runs = 0;
    for (int expert = begin; expert < end; ++expert) {
      lane_pairs += counts[expert];
      lane_runs += (counts[expert] + run_size - 1) / run_size;
    }
    int pair = sum_of_earlier_lanes(lane_pairs);
    int run = sum_of_earlier_lanes(lane_runs);
    for (int expert = begin; expert < end; ++expert) {
      next_place[expert] = pair;
      first_run[expert] = run;
      pair += counts[expert];
      run += (counts[expert] + run_size - 1) / run_size;
    }
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < EXPERTS; expert += SORT_THREADS) {
    int first_pair = next_place[expert];
    int run = first_run[expert];
    int count = counts[expert];
    for (int done = 0; done < count; done += run_size) {
      runs[run++] = {expert, first_pair + done, min(count - done, run_size)};
    }
  }
  __syncthreads();

  for (int pair = threadIdx.x; pair < num_pairs; pair += SORT_THREADS) {
    u32 place = atomicAdd(&next_place[expert_ids[pair]], 1u);
    sorted_pairs[place] = pair;
  }
}

// Adds up each token's rows of `pair_outputs`, times their routing weights. One block for each row of the padded step.
extern "C" __global__ void combine_experts(const Step* step, const Scalar* pair_outputs, const float* routing_weights,
                                           i64 width, Scalar* out) {
  i64 first_pair = (i64)blockIdx.x * EXPERTS_PER_TOKEN;
  bool is_token = blockIdx.x < step->num_tokens;
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float sum = 0.0f;
    if (is_token) {
#pragma unroll
      for (int i = 0; i < EXPERTS_PER_TOKEN; ++i) {
        i64 pair = first_pair + i;
        sum = fmaf(routing_weights[pair], to_float(pair_outputs[pair * width + column]), sum);
      }
    }
    out[blockIdx.x * width + column] = to_scalar(sum);
  }
}
