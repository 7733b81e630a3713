// The custom GEMM for weights of type Scalar. Each sum adds its inputs in order, in fp32, with no split-K.
//
// In half precision that is a chain of mma over 16 inputs at a time, as in cuBLASLt's kernels without split-K.
// Tensor cores would round fp32 to TF32, so fp32 uses plain FMA. An fp32 model's packed weights are handled here too.
//
// Defined by the launcher: WHOLE_UNITS (whether a row of inputs is a multiple of 16 bytes).
#include <gemm/formats.cuh>

#if SCALAR == FLOAT32
// Adds one stage to a warp's sums. `weights` and `x` are the warp's first rows in that stage.
template <typename Layout, int UNITS, int OUTPUT_TILES, int ROW_TILES>
__device__ inline void add_stage(Sums<OUTPUT_TILES, ROW_TILES>& sums, const char* weights, const char* x) {
  int lane = threadIdx.x % 32;
#pragma unroll(OUTPUT_TILES == 1 ? 8 : 2)
  for (int unit = 0; unit < UNITS; ++unit) {
    float4 inputs[2 * ROW_TILES];
#pragma unroll
    for (int j = 0; j < 2 * ROW_TILES; ++j)
      inputs[j] = *(const float4*)(x + j / 2 * 8 * Layout::ROW_BYTES + Layout::offset(lane % 4 * 2 + j % 2, unit));
#pragma unroll
    for (int i = 0; i < 2 * OUTPUT_TILES; ++i) {
      float4 weight = *(const float4*)(weights + i * 8 * Layout::ROW_BYTES + Layout::offset(lane / 4, unit));
#pragma unroll
      for (int j = 0; j < 2 * ROW_TILES; ++j) {
        float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = fmaf(weight.x, inputs[j].x, sum);
        sum = fmaf(weight.y, inputs[j].y, sum);
        sum = fmaf(weight.z, inputs[j].z, sum);
        sum = fmaf(weight.w, inputs[j].w, sum);
      }
    }
  }
}
#else
template <typename Layout, int UNITS, int OUTPUT_TILES, int ROW_TILES>
__device__ inline void add_stage(Sums<OUTPUT_TILES, ROW_TILES>& sums, const char* weights, const char* x) {
  int lane = threadIdx.x % 32;
#pragma unroll
  for (int unit = 0; unit < UNITS; unit += 4) {
    u32 b[ROW_TILES][4];  // 32 inputs of 8 rows, for two mma
    const char* first_x = x + Layout::offset(lane % 8, unit + lane / 8);
#pragma unroll
    for (int down = 0; down < ROW_TILES; ++down)
      load_matrices(b[down], (const u16*)(first_x + down * 8 * Layout::ROW_BYTES));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* first_weight = weights + Layout::offset(lane % 16, unit + 2 * half + lane / 16);
#pragma unroll
      for (int across = 0; across < OUTPUT_TILES; ++across) {
        u32 a[4];
        load_matrices(a, (const u16*)(first_weight + across * 16 * Layout::ROW_BYTES));
#pragma unroll
        for (int down = 0; down < ROW_TILES; ++down)
          mma(sums[across][down], a, b[down][2 * half], b[down][2 * half + 1]);
      }
    }
  }
}
#endif

template <typename Tile>
__device__ inline void load_scalars(const Tile& tile, char* to, int step, const Scalar* matrix, int inputs) {
#if WHOLE_UNITS
  tile.copy(to, step, matrix, inputs);
#else
  tile.fill(to, step, inputs, [&](i64 row, int input) { return matrix[row * inputs + input]; });
#endif
}

template <typename Tile>
__device__ inline void load_weights(const Tile& tile, char* to, int step, const Gemm& gemm) {
#if FORMAT != UNPACKED
  tile.fill(to, step, gemm.inputs, [&](i64 row, u32 input) { return weight_at(gemm, row, input); });
#else
  load_scalars(tile, to, step, (const Scalar*)gemm.weights, gemm.inputs);
#endif
}

// The block's warps form a grid: two across the outputs, and WARPS_DOWN down the rows.
// A stage of the pipeline holds UNITS units of each row.
template <int OUTPUTS, int ROWS, int WARPS_DOWN, int UNITS, int STAGES>
__device__ __forceinline__ void multiply(const Gemm& gemm) {
  constexpr int THREADS = 2 * WARPS_DOWN * 32;
  constexpr int OUTPUT_TILES = OUTPUTS / 2 / 16;
  constexpr int ROW_TILES = ROWS / WARPS_DOWN / 8;
  using WeightTile = InTile<OUTPUTS, UNITS, THREADS>;
  using XTile = InTile<ROWS, UNITS, THREADS>;

  OutTile<OUTPUTS, ROWS> tile(gemm);
  if (!tile.has_row(0)) return;
  WeightTile weights([&](int output) { return tile.has_output(output) ? tile.weight_row(output) : -1; });
  XTile x([&](int row) { return tile.has_row(row) ? tile.x_row(row) : -1; });
  int warp_output = threadIdx.x / 32 % 2 * 16 * OUTPUT_TILES;
  int warp_row = threadIdx.x / 32 / 2 * 8 * ROW_TILES;
  bool has_work = tile.has_output(warp_output) && tile.has_row(warp_row);

  Sums<OUTPUT_TILES, ROW_TILES> sums = {};
  auto load = [&](char* stage, int step) {
    load_weights(weights, stage, step, gemm);
    load_scalars(x, stage + WeightTile::BYTES, step, gemm.x, gemm.inputs);
  };
  auto compute = [&](const char* stage, int) {
    if (!has_work) return;
    const char* own_weights = stage + warp_output * WeightTile::ROW_BYTES;
    const char* own_x = stage + WeightTile::BYTES + warp_row * XTile::ROW_BYTES;
    add_stage<XTile, UNITS>(sums, own_weights, own_x);
  };
  int steps = (gemm.inputs + UNITS * UNIT - 1) / (UNITS * UNIT);
  pipeline<STAGES, WeightTile::BYTES + XTile::BYTES>(steps, load, compute);

  float* staged = (float*)dynamic_shared();
  tile.stage(staged, sums, warp_output, warp_row);
  __syncthreads();
  tile.template write<THREADS, 1>(staged);
}

// With few rows the GEMM is memory-bound. A small tile gives many blocks, and long stages keep loads in flight.
extern "C" __global__ void __launch_bounds__(128) gemm_32x16(GEMM_PARAMETERS) {
  multiply<32, 16, 2, 16, 4>(GEMM_ARGUMENTS);
}

extern "C" __global__ void __launch_bounds__(128) gemm_64x64(GEMM_PARAMETERS) {
  multiply<64, 64, 2, 8, 3>(GEMM_ARGUMENTS);
}

// In half precision, two blocks fit the registers of a multiprocessor.
extern "C" __global__ void __launch_bounds__(256, SCALAR != FLOAT32 && WHOLE_UNITS ? 2 : 1)
    gemm_128x128(GEMM_PARAMETERS) {
  multiply<128, 128, 4, 8, 3>(GEMM_ARGUMENTS);
}
