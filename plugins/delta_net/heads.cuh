// What comes before and after the recurrence. A warp takes one head of one token.
#pragma once

#include <delta_net/layout.cuh>

struct Inputs {
  const Scalar* qkv;
  const float* states;
  const float* conv;
  float unit_eps;
};

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// The convolution and the SiLU of DIM channels. Lane l gets those at l, l + 32 and so on, and zeros past the end.
template <int DIM, int PER_LANE>
__device__ inline void convolve(const Inputs& in, int token, Origin origin, int first_channel, float (&x)[PER_LANE]) {
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    int index = 32 * i + threadIdx.x % 32;
    x[i] = 0.0f;
    if (index >= DIM) continue;
    int channel = first_channel + index;
#pragma unroll
    for (int tap = 0; tap < CONV_SIZE; ++tap) {
      int earlier = token - HISTORY + tap;
      int stored_row = HISTORY + earlier - origin.first_token;
      float input = 0.0f;
      if (stored_row >= HISTORY)
        input = to_float(in.qkv[(i64)earlier * QKV_SIZE + channel]);
      else if (origin.source != NO_STATE)
        input = in.states[origin.source * STATE_SIZE + HISTORY_AT + stored_row * QKV_SIZE + channel];
      x[i] = fmaf(input, in.conv[channel * CONV_SIZE + tap], x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) x[i] *= sigmoid(x[i]);
}

template <int PER_LANE>
__device__ inline float sum_of_squares(const float (&x)[PER_LANE]) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) sum = fmaf(x[i], x[i], sum);
  return warp_reduce(sum, Sum());
}

// Writes PADDED_KEY_DIM values: a key of unit length, or a query of length 1 / sqrt(KEY_DIM).
__device__ inline void write_unit(const Inputs& in, int token, Origin origin, int key_head, bool is_key, float* to) {
  float x[PADDED_KEY_DIM / 32];
  convolve<KEY_DIM>(in, token, origin, (is_key ? KEYS_AT : 0) + key_head * KEY_DIM, x);
  float scale = 1.0f / sqrtf((sum_of_squares(x) + in.unit_eps) * (is_key ? 1.0f : KEY_DIM));
#pragma unroll
  for (int i = 0; i < PADDED_KEY_DIM / 32; ++i) to[32 * i + threadIdx.x % 32] = x[i] * scale;
}

// Writes PADDED_VALUE_DIM values.
__device__ inline void write_value(const Inputs& in, int token, Origin origin, int head, float* to) {
  float x[PADDED_VALUE_DIM / 32];
  convolve<VALUE_DIM>(in, token, origin, VALUES_AT + head * VALUE_DIM, x);
#pragma unroll
  for (int i = 0; i < PADDED_VALUE_DIM / 32; ++i) to[32 * i + threadIdx.x % 32] = x[i];
}

// Writes the head's decay and its rate. `row` is the token's: b and then a.
__device__ inline void write_gate(const Scalar* row, const float* log_rate, const float* time_bias, int head,
                                  float* to) {
  if (threadIdx.x % 32) return;
  float time = to_float(row[VALUE_HEADS + head]) + time_bias[head];
  float softplus = time > 20.0f ? time : log1pf(expf(time));
  to[0] = expf(-expf(log_rate[head]) * softplus);
  to[1] = sigmoid(to_float(row[head]));
}

// The RMS norm of what a query has read.
__device__ inline void write_normed(const float* read, const float* weight, float eps, Scalar* to) {
  float x[PADDED_VALUE_DIM / 32];
#pragma unroll
  for (int i = 0; i < PADDED_VALUE_DIM / 32; ++i) x[i] = read[32 * i + threadIdx.x % 32];
  float scale = 1.0f / sqrtf(sum_of_squares(x) / VALUE_DIM + eps);
#pragma unroll
  for (int i = 0; i < PADDED_VALUE_DIM / 32; ++i) {
    int index = 32 * i + threadIdx.x % 32;
    if (index < VALUE_DIM) to[index] = to_scalar(x[i] * scale * weight[index]);
  }
}

// Writes one channel's last inputs to each state that the sequence keeps. One of those may be its source, so every
// convolution that reads the channel must have run.
__device__ inline void keep_history(const StatePlan* plan, const Sequence& sequence, const Scalar* qkv, float* states,
                                    int channel) {
  float* history = states + HISTORY_AT + channel;
  int from = sequence.source;
  int start = sequence.first_token;  // `from` has the inputs before this token
  for (int index = sequence.first_keep; index < sequence.end_keep; ++index) {
    Keep keep = plan->keeps()[index];
    int shift = keep.token + 1 - start;
    float inputs[CONV_SIZE];
#pragma unroll
    for (int row = 0; row < HISTORY; ++row) {
      if (row + shift >= HISTORY)
        inputs[row] = to_float(qkv[(i64)(start + row + shift - HISTORY) * QKV_SIZE + channel]);
      else
        inputs[row] = from == NO_STATE ? 0.0f : history[from * STATE_SIZE + (row + shift) * QKV_SIZE];
    }
#pragma unroll
    for (int row = 0; row < HISTORY; ++row) history[keep.slot * STATE_SIZE + row * QKV_SIZE] = inputs[row];
    from = keep.slot;
    start = keep.token + 1;
  }
}
