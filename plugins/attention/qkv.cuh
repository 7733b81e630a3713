// Applies the norms and RoPE to one token, and writes its K and V to the cache.
#pragma once

#include <attention/layout.cuh>
#include <pack.cuh>
#include <step.cuh>

constexpr int KEY_HEADS = READS_ONLY || LATENT_DIM ? 0 : KV_HEADS;  // in `qkv`
constexpr int QKV_SIZE = (HEADS + 2 * KEY_HEADS) * HEAD_DIM;
constexpr int NORMED_HEADS = HEADS + (1 + VALUE_NORM) * KEY_HEADS;
constexpr int NORM_WEIGHT_HEADS = QK_NORM == QK_NORM_HEAD ? 2 - READS_ONLY : HEADS + KEY_HEADS;
constexpr int NORM_WEIGHT_SIZE = LATENT_DIM ? LATENT_DIM : NORM_WEIGHT_HEADS * HEAD_DIM;
constexpr int HEAD_PACKS = HEAD_DIM / PACK;

__device__ inline bool is_finite(float x) { return x - x == 0.0f; }

// What the queries at a position are multiplied by.
__device__ inline float growth_at(int position, float query_growth) {
#if GROWTH_PERIOD
  return 1.0f + query_growth * logf(1 + position / GROWTH_PERIOD);
#else
  return 1.0f;
#endif
}

// Where a token is, for RoPE. Without ROPE_AXES, all three are its position.
struct RopePosition {
  int time, row, column;

  __device__ int for_pair(int pair, const float* frequencies) const {
    if (!ROPE_AXES) return time;
    float axis = frequencies[ROTARY_PAIRS + pair];
    return axis == 0.0f ? time : axis == 1.0f ? row : column;
  }
};

__device__ inline RopePosition rope_position(const Step* step, u32 token_index, const Token& token) {
  if (!ROPE_AXES) return {token.position, token.position, token.position};
  const TokenExtra& extra = step->extras()[token_index];
  return {extra.rope_time, extra.rope_row, extra.rope_column};
}

// What a block computes once for its token, in shared memory.
struct QkvTables {
  // Indexed by dimension. RoPE rotates d and d + ROTARY_PAIRS as a pair, so the first half of the sines is negated.
  alignas(Pack<float>) float cosines[2 * ROTARY_PAIRS + 1];
  alignas(Pack<float>) float sines[2 * ROTARY_PAIRS + 1];
  float squares[NORMED_HEADS];
  float norm_factors[NORMED_HEADS];  // the RMS norm's factor for each head. With a latent, the first is the latent's
};

// On sm_120, inlining `fill_tables` makes attend_one_token spill registers for large heads.
#if __CUDA_ARCH__ >= 1200 && HEAD_DIM > 128
#define TABLES_FUNCTION __device__ __noinline__
#else
#define TABLES_FUNCTION __device__
#endif

// One token's row of the QKV projection. Heads are numbered through Q, then K, then V. A latent is the K head.
struct TokenQkv {
  const Scalar* __restrict__ heads;
  const float* __restrict__ norm_weight;
  QkvTables& tables;
  const Scalar* __restrict__ latent;

  // The whole block calls this, and it ends with a barrier.
  TABLES_FUNCTION void fill_tables(RopePosition position, const float* frequencies, float rope_scale,
                                   float norm_eps) const {
    for (int pair = threadIdx.x; pair < ROTARY_PAIRS; pair += blockDim.x) {
      float sine, cosine;
      sincosf((float)position.for_pair(pair, frequencies) * frequencies[pair], &sine, &cosine);
      tables.cosines[pair] = cosine * rope_scale;
      tables.cosines[pair + ROTARY_PAIRS] = cosine * rope_scale;
      tables.sines[pair] = -sine * rope_scale;
      tables.sines[pair + ROTARY_PAIRS] = sine * rope_scale;
    }
    if (QK_NORM != QK_NORM_NONE || VALUE_NORM) find_norm_factors(norm_eps);
    if (LATENT_DIM && threadIdx.x < 32) find_latent_factor(norm_eps);
    __syncthreads();
  }

  // PACK values of a query, from dimension `d` on, as attention takes them.
  __device__ Pack<float> query(int head, int d, float growth) const {
    return GROWTH_PERIOD ? scaled(rotated(head, d), growth) : rotated(head, d);
  }

  // The block's last threads go first here, because its first threads are busy with the queries.
  __device__ void write_keys_and_values(int first_kv_head, int num_kv_heads, Scalar* slot) const {
    for (u32 pack = blockDim.x - 1 - threadIdx.x; pack < num_kv_heads * HEAD_PACKS; pack += blockDim.x) {
      if (LATENT_DIM)
        write_latent(pack * PACK, slot);
      else
        write_key_and_value(first_kv_head + pack / HEAD_PACKS, pack % HEAD_PACKS * PACK, slot);
    }
  }

 private:
  __device__ static Pack<float> scaled(Pack<float> x, float factor) {
#pragma unroll
    for (int i = 0; i < PACK; ++i) x.at[i] *= factor;
    return x;
  }

  // PACK values of a Q or K head, from dimension `d` on, after the norm and RoPE.
  __device__ Pack<float> rotated(int head, int d) const {
    Pack<float> x = normed(head, d);
    if (d >= 2 * ROTARY_PAIRS) return x;
    Pack<float> partner = normed(head, d < ROTARY_PAIRS ? d + ROTARY_PAIRS : d - ROTARY_PAIRS);
    Pack<float> cosine = load(tables.cosines + d);
    Pack<float> sine = load(tables.sines + d);
#pragma unroll
    for (int i = 0; i < PACK; ++i) x.at[i] = x.at[i] * cosine.at[i] + partner.at[i] * sine.at[i];
    return x;
  }

  // The causal mask hides a NaN key, but not a NaN value, since 0 * NaN is NaN. So a value that is not finite becomes
  // zero, and its key becomes NaN. Then only the tokens that may attend to it get a NaN.
  __device__ void write_key_and_value(int kv_head, int d, Scalar* slot) const {
    Pack<float> value = load(heads + (HEADS + KV_HEADS + kv_head) * HEAD_DIM + d);
    if (VALUE_NORM) value = scaled(value, tables.norm_factors[HEADS + KV_HEADS + kv_head]);
    Pack<float> key = rotated(HEADS + kv_head, d);
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (is_finite(value.at[i])) continue;
      key.at[i] = NOT_A_NUMBER;
      value.at[i] = 0.0f;
    }
    store(slot + kv_head * PADDED_DIM + d, key);
    store(slot + VALUES_AT + kv_head * PADDED_DIM + d, value);
  }

  // The same for a latent, where only RoPE's dimensions are no part of the value. So they take the NaN.
  __device__ void write_latent(int d, Scalar* slot) const {
    Pack<float> key = rotated(HEADS, d);
    if (!is_finite(tables.squares[0])) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) key.at[i] = d < 2 * ROTARY_PAIRS ? NOT_A_NUMBER : 0.0f;
    }
    store(slot + column_of(d), key);
  }

  __device__ Pack<float> normed_latent(int d) const {
    Pack<float> x = load(latent + d);
    if (d < 2 * ROTARY_PAIRS) return x;
    Pack<float> weight = load(norm_weight + (d - 2 * ROTARY_PAIRS));
#pragma unroll
    for (int i = 0; i < PACK; ++i) x.at[i] = x.at[i] * tables.norm_factors[0] * weight.at[i];
    return x;
  }

  __device__ Pack<float> normed(int head, int d) const {
    if (LATENT_DIM && head == HEADS) return normed_latent(d);
    Pack<float> x = load(heads + head * HEAD_DIM + d);
    if (QK_NORM == QK_NORM_NONE) return x;
    int weight_row = QK_NORM == QK_NORM_HEAD ? head >= HEADS : head;
    Pack<float> weight = load(norm_weight + weight_row * HEAD_DIM + d);
#pragma unroll
    for (int i = 0; i < PACK; ++i) x.at[i] = x.at[i] * tables.norm_factors[head] * weight.at[i];
    return x;
  }

  // One warp calls this.
  __device__ void find_latent_factor(float eps) const {
    float sum = 0.0f;
    for (int d = 2 * ROTARY_PAIRS + threadIdx.x * PACK; d < HEAD_DIM; d += 32 * PACK) {
      Pack<float> x = load(latent + d);
#pragma unroll
      for (int i = 0; i < PACK; ++i) sum = fmaf(x.at[i], x.at[i], sum);
    }
    sum = warp_reduce(sum, Sum());
    if (threadIdx.x > 0) return;
    tables.squares[0] = sum;
    tables.norm_factors[0] = 1.0f / sqrtf(sum / VALUE_DIM + eps);
  }

  // Four lanes take each head, so the order of a sum does not depend on the size of the block.
  __device__ void find_norm_factors(float eps) const {
    for (int first_head = 0; first_head < NORMED_HEADS; first_head += blockDim.x / 4) {
      int head = first_head + threadIdx.x / 4;
      float sum = 0.0f;
#pragma unroll 4
      for (int pack = threadIdx.x % 4; head < NORMED_HEADS && pack < HEAD_PACKS; pack += 4) {
        Pack<float> x = load(heads + head * HEAD_DIM + pack * PACK);
#pragma unroll
        for (int i = 0; i < PACK; ++i) sum = fmaf(x.at[i], x.at[i], sum);
      }
      sum = warp_reduce(sum, Sum(), 4);
      if (head < NORMED_HEADS && threadIdx.x % 4 == 0) tables.squares[head] = sum;
    }
    __syncthreads();
    for (int head = threadIdx.x; head < NORMED_HEADS; head += blockDim.x) {
      int first = head;
      int count = 1;
      if (QK_NORM == QK_NORM_WHOLE && head < HEADS + KV_HEADS) {
        first = head < HEADS ? 0 : HEADS;
        count = head < HEADS ? HEADS : KV_HEADS;
      }
      float sum = 0.0f;
      for (int other = first; other < first + count; ++other) sum += tables.squares[other];
      tables.norm_factors[head] = 1.0f / sqrtf(sum / (count * HEAD_DIM) + eps);
    }
  }
};
