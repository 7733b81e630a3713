// The logits processors: logit bias, penalties, banned and allowed tokens, and a grammar's bitmask.
// logits_processors.py packs a request's processors into words, and does the same work in NumPy.
#pragma once

#include <sampling/row.cuh>

// A null bitmask allows every token.
__device__ inline bool allows(const u32* bitmask, int id) { return !bitmask || bitmask[id / 32] >> id % 32 & 1; }

// Writes the processed logits to `out`. The whole block calls this.
// `history` is the sequence's `length` tokens so far. The biases in `processors` are overwritten.
__device__ inline void apply_logits_processors(const float* logits, int vocab_size, int* processors, const u32* bitmask,
                                               const int* history, int length, float* out) {
  ProcessorsHeader header = *(const ProcessorsHeader*)processors;
  int* after_header = processors + sizeof(ProcessorsHeader) / 4;
  const u32* allowed = header.num_allowed_words ? (const u32*)after_header : nullptr;
  int* biased_ids = after_header + header.num_allowed_words;
  float* biases = (float*)biased_ids + header.num_biases;
  const int* stop_ids = biased_ids + 2 * header.num_biases;
  const int* bad_bounds = stop_ids + header.num_stop_ids;
  const int* bad_tokens = bad_bounds + header.num_bad_sequences + 1;

  // Until `out` is filled, it counts each token: 1 if it is in the prompt, plus 2 for each time it was sampled.
  u32* counts = (u32*)out;
  bool has_penalties = header.repetition != 1.0f || header.presence != 0.0f || header.frequency != 0.0f;
  if (has_penalties) {
    for (int id = threadIdx.x; id < vocab_size; id += THREADS) counts[id] = 0;
    __syncthreads();
    for (int at = threadIdx.x; at < header.prompt_length; at += THREADS) {
      if (history[at] < vocab_size) counts[history[at]] = 1;  // an image's placeholder may lie outside the vocabulary
    }
    __syncthreads();
    for (int at = header.prompt_length + threadIdx.x; at < length; at += THREADS) atomicAdd(&counts[history[at]], 2u);
    __syncthreads();
  }
  auto penalise_and_mask = [&](int id, float logit) {
    u32 count = has_penalties ? counts[id] : 0;
    if (count) logit = logit < 0.0f ? logit * header.repetition : logit / header.repetition;
    if (count > 1) logit -= header.presence + header.frequency * (count / 2);
    return allows(allowed, id) && allows(bitmask, id) ? logit : MINUS_INFINITY;
  };

  // A bias comes before the penalties, and filling `out` destroys the counts. So the biased tokens are done first,
  // and their results wait in `biases`.
  for (int i = threadIdx.x; i < header.num_biases; i += THREADS) {
    biases[i] = penalise_and_mask(biased_ids[i], logits[biased_ids[i]] + biases[i]);
  }
  __syncthreads();
  for_each_logit(logits, vocab_size, [&](int id, float logit) { out[id] = penalise_and_mask(id, logit); });
  __syncthreads();
  for (int i = threadIdx.x; i < header.num_biases; i += THREADS) out[biased_ids[i]] = biases[i];
  __syncthreads();

  // Stop tokens are banned until the sequence has its `min_tokens`.
  for (int i = threadIdx.x; i < header.num_stop_ids && length < header.min_length; i += THREADS) {
    out[stop_ids[i]] = MINUS_INFINITY;
  }

  // A bad sequence's last token is banned if the history ends with the rest of that sequence.
  for (int bad = threadIdx.x; bad < header.num_bad_sequences; bad += THREADS) {
    int prefix_length = bad_bounds[bad + 1] - 1 - bad_bounds[bad];
    bool matches = prefix_length <= length;
    for (int i = 0; matches && i < prefix_length; ++i) {
      matches = history[length - prefix_length + i] == bad_tokens[bad_bounds[bad] + i];
    }
    if (matches) out[bad_tokens[bad_bounds[bad] + prefix_length]] = MINUS_INFINITY;
  }
  __syncthreads();
}
