// What the logprob and sampling kernels share. The structs mirror records.py.
#pragma once

#include <common.cuh>

#define THREADS 512

enum Full { FULL_NONE, FULL_LOGITS, FULL_LOGPROBS };

struct HeadRow {
  int source, record, target, top, chosen_at, chosen, full;
  float temperature;
  int row, position;
  u64 stream;
  float draw_temperature;
  int top_k;
  float top_p;
  int processed_top;
  float min_p;
  int rules_at, rules, masked;
};

// A record starts with these words. Top ids, top logprobs, chosen logprobs and the full row follow.
struct RecordStart {
  int token;
  float logprob;
  int rank;
  float entropy;
};

struct Normaliser {
  float peak, log_sum;  // log_sum is NaN if the row has no distribution
  int best, unused;
};

__device__ inline float cool(float gap, float temperature) { return temperature == 1.0f ? gap : gap / temperature; }

// Every logprob comes from this one expression, so a token has one value wherever it appears.
__device__ inline float logprob_of(float logit, const Normaliser& normaliser, float temperature) {
  return cool(logit - normaliser.peak, temperature) - normaliser.log_sum;
}

// Keys order like values, and equal values by the lower id. No key is zero.
__device__ inline u64 key_of(float value, int id) {
  u32 bits = __float_as_uint(value + 0.0f);  // the sum turns -0 into +0
  return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (u32)~id;
}
__device__ inline int id_of(u64 key) { return (int)~(u32)key; }
__device__ inline float value_of(u64 key) {
  u32 bits = (u32)(key >> 32);
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// Calls visit(id, logit) for groups of four ids, from group `first` in steps of `step`. Padding is never visited.
template <typename Visit>
__device__ inline void for_groups(const float* logits, int vocab, int first, int step, Visit visit) {
#pragma unroll 4
  for (int id = 4 * first; id < vocab; id += 4 * step) {
    float4 four = *(const float4*)(logits + id);
    visit(id, four.x);
    if (id + 1 < vocab) visit(id + 1, four.y);
    if (id + 2 < vocab) visit(id + 2, four.z);
    if (id + 3 < vocab) visit(id + 3, four.w);
  }
}

template <typename Visit>
__device__ inline void for_row(const float* logits, int vocab, Visit visit) {
  for_groups(logits, vocab, threadIdx.x, THREADS, visit);
}
