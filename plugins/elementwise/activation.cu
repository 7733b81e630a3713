// What follows a GEMM element by element: its bias, an MLP's activation, a gate, or a sum.
//
// Defined by the launcher: ACTIVATION (such as SILU), and GATED.
#include <elementwise/add.cuh>

// x * sigmoid(gate), with the fast exponential and division. Exact ones would take nearly as long as the memory access.
__device__ inline float times_sigmoid(float x, float gate) { return __fdividef(x, 1.0f + fast_exp2(gate * -LOG2_E)); }

__device__ inline float activation(float x, int kind) {
  switch (kind) {
    case SIGMOID:
      return times_sigmoid(1.0f, x);
    case SILU:
      return times_sigmoid(x, x);
    case GELU:
      return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    case GELU_TANH:  // uses 1 + tanh(u) = 2 sigmoid(2 u)
      return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
    case QUICK_GELU:
      return times_sigmoid(x, 1.702f * x);
    default:  // RELU, written so that a NaN stays a NaN
      return x < 0.0f ? 0.0f : x;
  }
}

// Unlike fminf, it keeps a NaN.
__device__ inline float at_most(float x, float limit) { return x > limit ? limit : x; }

// Each thread fills one pack of out [num_rows, width] with compute(row, column).
template <typename Compute>
__device__ inline void fill(i64 num_rows, i64 width, Scalar* out, Compute compute) {
  u32 row_packs = width / PACK;
  u32 index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= num_rows * row_packs) return;
  store(out + (i64)index * PACK, compute(index / row_packs, index % row_packs * PACK));
}

// `width` is that of `out`. In a gated MLP a row of `x` is twice as wide: the gate, and then the up projection.
// A `limit` other than 0 clamps the gate from above, and the up projection from both sides, and adds 1 to the latter.
extern "C" __global__ void __launch_bounds__(THREADS)
    activate(const Scalar* x, const Scalar* bias, const float* divisor, float limit, i64 num_rows, i64 width,
             Scalar* out) {
  fill(num_rows, width, out, [&](i64 row, i64 column) {
    const Scalar* input = x + row * width * (1 + GATED) + column;
    Pack<float> values = load(input);
    Pack<float> up = GATED ? load(input + width) : Pack<float>{};
    add(values, bias, column);
    if (GATED) add(up, bias, width + column);
    if (GATED && limit != 0.0f) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        values.at[i] = at_most(values.at[i], limit);
        up.at[i] = 1.0f - at_most(-at_most(up.at[i], limit), limit);
      }
    }
#pragma unroll
    for (int i = 0; i < PACK; ++i) values.at[i] = activation(values.at[i], ACTIVATION) * (GATED ? up.at[i] : 1.0f);
    if (divisor) {
      Pack<float> by = load(divisor + column);
#pragma unroll
      for (int i = 0; i < PACK; ++i) values.at[i] = __fdividef(values.at[i], by.at[i]);
    }
    return values;
  });
}

// out = x * activation(gate). `gate_width` is `width`, or 1 for a gate that serves the whole row.
extern "C" __global__ void __launch_bounds__(THREADS)
    apply_gate(const Scalar* x, const Scalar* gate, i64 gate_width, i64 kind, i64 num_rows, i64 width, Scalar* out) {
  fill(num_rows, width, out, [&](i64 row, i64 column) {
    Pack<float> values = load(x + row * width + column);
    Pack<float> gates;
    if (gate_width == 1) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) gates.at[i] = to_float(gate[row]);
    } else {
      gates = load(gate + row * width + column);
    }
#pragma unroll
    for (int i = 0; i < PACK; ++i) values.at[i] *= activation(gates.at[i], kind);
    return values;
  });
}

// out = (x + y) * scale
extern "C" __global__ void __launch_bounds__(THREADS)
    scaled_sum(const Scalar* x, const Scalar* y, float scale, i64 num_rows, i64 width, Scalar* out) {
  fill(num_rows, width, out, [&](i64 row, i64 column) {
    Pack<float> sum = load(x + row * width + column);
    add(sum, y, row * width + column);
#pragma unroll
    for (int i = 0; i < PACK; ++i) sum.at[i] *= scale;
    return sum;
  });
}

// In place.
extern "C" __global__ void __launch_bounds__(THREADS) add_bias(Scalar* x, const Scalar* bias, i64 num_rows, i64 width) {
  fill(num_rows, width, x, [&](i64 row, i64 column) {
    Pack<float> sum = load(x + row * width + column);
    add(sum, bias, column);
    return sum;
  });
}
