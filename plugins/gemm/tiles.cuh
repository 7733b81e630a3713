// What gemm.cu and gemm_packed.cu share. Each computes out = x W^T + bias, where W may be one of several experts'.
//
// A block computes one tile of `out`: some outputs of some rows. Each file has a kernel for each size of tile. All of
// them add a row's terms in the same order, so its bits depend neither on the tile nor on the other rows.
// `TILES` in kernel_specs.py lists each kernel's tile, threads and shared memory.
#pragma once

#include <common.cuh>

// Consecutive blocks take the same outputs for this many tiles of rows, so they find each other's weights in L2.
constexpr int BAND = 8;

struct Gemm {
  const Scalar* x;
  const void* weights;  // [outputs, inputs] for each expert; for packed ones, see formats.py
  const void* scales;
  const unsigned char* zeros;
  const Scalar* bias;  // [outputs] for each expert
  int num_rows, inputs, outputs;
  // Without `runs`, the GEMM takes the first `num_rows` rows of x. With them, its rows are pairs of a token and an
  // expert (see experts.cu): pair p reads row p / fan_out of x, and writes row p of out.
  const ExpertRun* runs;
  const int* sorted_pairs;
  int fan_out;
  void* out;
  bool fp32_out;  // whether `out` is float rather than Scalar
};

#define GEMM_PARAMETERS                                                                                              \
  const Scalar *x, const void *weights, const void *scales, const unsigned char *zeros, const Scalar *bias,          \
      i64 num_rows, i64 inputs, i64 outputs, const ExpertRun *runs, const int *sorted_pairs, i64 fan_out, void *out, \
      i64 fp32_out
#define GEMM_ARGUMENTS                                                                              \
  {x,    weights,      scales,       zeros, bias,         (int)num_rows, (int)inputs, (int)outputs, \
   runs, sorted_pairs, (int)fan_out, out,   fp32_out != 0}

// A warp's sums, as mma lays them out. In each tile of 16 outputs and 8 rows, a lane holds outputs lane / 4 + {0, 8}
// of rows 2 (lane % 4) + {0, 1}.
template <int OUTPUT_TILES, int ROW_TILES>
using Sums = float[OUTPUT_TILES][ROW_TILES][4];

// The tile of `out` that this block computes.
template <int OUTPUTS, int ROWS>
struct OutTile {
  static constexpr int STRIDE = OUTPUTS + 4;  // of its sums in shared memory; the padding avoids bank conflicts
  static constexpr int FLOATS = ROWS * STRIDE;

  const Gemm& gemm;
  ExpertRun run;  // the tile's rows; none, if the routing leaves this block nothing to do
  int first_output;

  __device__ explicit OutTile(const Gemm& gemm) : gemm(gemm) {
    u32 tiles_across = (gemm.outputs + OUTPUTS - 1) / OUTPUTS;
    u32 band_start = blockIdx.x / (BAND * tiles_across) * BAND;
    u32 band_height = min(gridDim.x / tiles_across - band_start, (u32)BAND);
    u32 place_in_band = blockIdx.x - band_start * tiles_across;
    int index = band_start + place_in_band % band_height;
    run = gemm.runs ? gemm.runs[index] : ExpertRun{0, index * ROWS, min(gemm.num_rows - index * ROWS, ROWS)};
    first_output = place_in_band / band_height * OUTPUTS;
  }

  __device__ bool has_row(int row) const { return row < run.count; }
  __device__ bool has_output(int output) const { return first_output + output < gemm.outputs; }
  __device__ int out_row(int row) const { return gemm.runs ? gemm.sorted_pairs[run.first + row] : run.first + row; }
  __device__ int x_row(int row) const { return (u32)out_row(row) / (u32)gemm.fan_out; }
  __device__ int weight_row(int output) const { return run.expert * gemm.outputs + first_output + output; }

  // Stores a warp's sums, which start at `output` and `row` of the tile, to the FLOATS of shared memory at `staged`.
  template <int OUTPUT_TILES, int ROW_TILES>
  __device__ static void stage(float* staged, const Sums<OUTPUT_TILES, ROW_TILES>& sums, int output, int row) {
    int lane = threadIdx.x % 32;
    float* first = staged + (row + lane % 4 * 2) * STRIDE + output + lane / 4;
#pragma unroll
    for (int across = 0; across < OUTPUT_TILES; ++across) {
#pragma unroll
      for (int down = 0; down < ROW_TILES; ++down) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          first[(8 * down + i % 2) * STRIDE + 16 * across + i / 2 * 8] = sums[across][down][i];
      }
    }
  }

  // The block adds PARTS staged sums in order, then the bias, and writes the result. A thread takes four outputs.
  template <int THREADS, int PARTS>
  __device__ void write(const float* staged) const {
    constexpr int ACROSS = OUTPUTS / 4;
    int output = threadIdx.x % ACROSS * 4;
    if (!has_output(output)) return;
    // Without a bias, zero is added. That turns -0 into +0, whose sign would otherwise depend on the padding.
    float bias[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gemm.bias && has_output(output + i)) bias[i] = to_float(gemm.bias[weight_row(output + i)]);
    }
    for (int row = threadIdx.x / ACROSS; has_row(row); row += THREADS / ACROSS) {
      float4 total = *(const float4*)(staged + row * STRIDE + output);
#pragma unroll
      for (int part = 1; part < PARTS; ++part) {
        float4 more = *(const float4*)(staged + part * FLOATS + row * STRIDE + output);
        total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
      }
      float values[4] = {total.x + bias[0], total.y + bias[1], total.z + bias[2], total.w + bias[3]};
      store((i64)out_row(row) * gemm.outputs + first_output + output, output, values);
    }
  }

  __device__ void store(i64 at, int output, const float (&values)[4]) const {
    if (gemm.outputs % 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!has_output(output + i)) continue;
        if (gemm.fp32_out) {
          ((float*)gemm.out)[at + i] = values[i];
        } else {
          ((Scalar*)gemm.out)[at + i] = to_scalar(values[i]);
        }
      }
      return;
    }
#if SCALAR != FLOAT32
    if (!gemm.fp32_out) {
      ((u64*)gemm.out)[at / 4] = (u64)pack_halves(values[2], values[3]) << 32 | pack_halves(values[0], values[1]);
      return;
    }
#endif
    ((float4*)gemm.out)[at / 4] = {values[0], values[1], values[2], values[3]};
  }
};

constexpr int UNIT = 16 / sizeof(Scalar);  // a unit is 16 bytes of inputs, which are copied and read together

// A tile of x or of W in shared memory: ROWS rows, and UNITS units of each. UNITS is 8 or 16.
template <int ROWS, int UNITS, int THREADS>
struct InTile {
  static constexpr int ROW_BYTES = 16 * UNITS;
  static constexpr int BYTES = ROWS * ROW_BYTES;
  static constexpr int PASS_ROWS = THREADS / UNITS;
  static constexpr int PASSES = ROWS / PASS_ROWS;
  static_assert(PASS_ROWS % 8 == 0 && ROWS % PASS_ROWS == 0, "a thread's units must lie a fixed distance apart");

  // A swizzle that repeats every eight rows. It avoids bank conflicts for both ways that a warp reads the tile:
  // one unit of eight rows, or every fourth unit of two rows.
  __device__ static u32 offset(u32 row, u32 unit) { return row * ROW_BYTES + 16 * (unit ^ row % 8 ^ unit / 8 * 2); }

  // The rows of the matrix that this thread copies. A negative one is skipped, and its sums are never written.
  int sources[PASSES];

  template <typename Source>
  __device__ explicit InTile(Source source_of) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) sources[pass] = source_of(threadIdx.x / UNITS + pass * PASS_ROWS);
  }

  // Calls move(to, row, unit) for each of this thread's units of the `step`-th tile along the inputs.
  template <typename Move>
  __device__ void for_units(char* tile, int step, Move move) const {
    char* to = tile + offset(threadIdx.x / UNITS, threadIdx.x % UNITS);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (sources[pass] < 0) continue;
      move((Scalar*)(to + pass * PASS_ROWS * ROW_BYTES), sources[pass], step * UNITS + threadIdx.x % UNITS);
    }
  }

  // Starts to load a tile of a matrix whose rows are whole units. Inputs past the end become zeros.
  // Units are counted in 32 bits, which is enough for 64 GiB, and saves the registers of a pointer to each row.
  __device__ void copy(char* tile, int step, const Scalar* matrix, u32 inputs) const {
    u32 row_units = inputs / UNIT;
    for_units(tile, step, [&](Scalar* to, u32 row, u32 unit) {
      copy_async(to, (const uint4*)matrix + (row * row_units + min(unit, row_units - 1)), unit < row_units);
    });
  }

  // Loads a tile of any matrix, from element(row, input). Its loads are synchronous, so it is slower.
  template <typename Element>
  __device__ void fill(char* tile, int step, u32 inputs, Element element) const {
    for_units(tile, step, [&](Scalar* to, u32 row, u32 unit) {
#pragma unroll
      for (u32 i = 0; i < UNIT; ++i) to[i] = unit * UNIT + i < inputs ? element(row, unit * UNIT + i) : (Scalar)0;
    });
  }
};

// The block calls compute(stage, step) for each step in order, while load(stage, step) runs STAGES - 1 steps ahead in a
// ring of shared memory. It ends in a barrier, after which that memory is free.
template <int STAGES, int STAGE_BYTES, typename Load, typename Compute>
__device__ __forceinline__ void pipeline(int steps, Load load, Compute compute) {
  char* ring = dynamic_shared();
  // Every step commits a group of copies, even an empty one, so that `await_copies` can count them.
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps) load(ring + step * STAGE_BYTES, step);
    commit_copies();
  }
  int stage = 0;
  int freed = STAGES - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();  // every thread's part of this stage has landed, and every warp has left the last one
    if (step + STAGES - 1 < steps) load(ring + freed * STAGE_BYTES, step + STAGES - 1);
    commit_copies();
    __syncwarp();  // lanes load different amounts, and ldmatrix and mma need them all
    compute(ring + stage * STAGE_BYTES, step);
    freed = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  __syncthreads();
}
