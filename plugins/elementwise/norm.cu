// The residual addition, fused with RMSNorm or LayerNorm. A row's bits do not depend on the number of rows.
//
// Defined by the launcher: LAYER_NORM (0 for RMSNorm).
#include <elementwise/add.cuh>

// sum = (residual + residual_scale * (a + a_bias + b + b_bias)) * *factor
// out = norm(sum), and `out_fp32` gets the same values before they are rounded
//
// Any pointer but `out` may be null. Without `norm_weight` there is no norm, and `out` is just the sum, rounded.
// `sum` and `out_fp32` may be the same memory as `residual`: there is one block for each row, and a thread reads back
// only what it wrote itself.
extern "C" __global__ void __launch_bounds__(THREADS)
    add_norm(const float* residual, const Scalar* a, const Scalar* a_bias, const Scalar* b, const Scalar* b_bias,
             float residual_scale, const float* factor, float* sum, const float* norm_weight, const float* norm_bias,
             float eps, i64 width, Scalar* out, float* out_fp32) {
  i64 row_start = blockIdx.x * width;
  auto compute_sum = [&](int column) {
    Pack<float> x = residual ? load(residual + row_start + column) : Pack<float>{};
    add(x, a, row_start + column, residual_scale);
    add(x, a_bias, column, residual_scale);
    add(x, b, row_start + column, residual_scale);
    add(x, b_bias, column, residual_scale);
    if (factor) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) x.at[i] *= *factor;
    }
    return x;
  };
  // With few rows, most of the time would go on waiting for each of these in turn.
  if (blockIdx.x == 0) {
    prefetch_array(norm_weight, width);
    prefetch_array(norm_bias, width);
    prefetch_array(a_bias, width);
    prefetch_array(b_bias, width);
  }
  Pack<float> first_pack = {};  // a thread's first pack of the sum stays in registers
  auto reload_sum = [&](int column) {
    if (column < THREADS * PACK) return first_pack;
    return sum ? load(sum + row_start + column) : compute_sum(column);
  };

  float total = 0.0f;  // of the values for LayerNorm, and of their squares for RMSNorm
  for (int column = threadIdx.x * PACK; column < width; column += THREADS * PACK) {
    Pack<float> x = compute_sum(column);
    if (column < THREADS * PACK) first_pack = x;
    if (sum) store(sum + row_start + column, x);
#pragma unroll
    for (int i = 0; i < PACK; ++i) total += LAYER_NORM ? x.at[i] : x.at[i] * x.at[i];
  }
  float average = block_reduce(total, Sum()) / width;
  float mean = LAYER_NORM ? average : 0.0f;
  float variance = average;

  // LayerNorm takes a second pass, because mean(x^2) - mean(x)^2 would lose digits to cancellation.
  if (LAYER_NORM) {
    float squares = 0.0f;
    for (int column = threadIdx.x * PACK; column < width; column += THREADS * PACK) {
      Pack<float> x = reload_sum(column);
#pragma unroll
      for (int i = 0; i < PACK; ++i) squares += (x.at[i] - mean) * (x.at[i] - mean);
    }
    variance = block_reduce(squares, Sum()) / width;
  }

  float inverse_std = 1.0f / sqrtf(variance + eps);
  for (int column = threadIdx.x * PACK; column < width; column += THREADS * PACK) {
    Pack<float> x = reload_sum(column);
    if (norm_weight) {
      Pack<float> weight = load(norm_weight + column);
      Pack<float> bias = LAYER_NORM ? load(norm_bias + column) : Pack<float>{};
#pragma unroll
      for (int i = 0; i < PACK; ++i) x.at[i] = fmaf((x.at[i] - mean) * inverse_std, weight.at[i], bias.at[i]);
    }
    if (out_fp32) store(out_fp32 + row_start + column, x);
    store(out + row_start + column, x);
  }
}
