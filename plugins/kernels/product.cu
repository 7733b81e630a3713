// out = x W^T + bias, where W may be 4-bit (the layout of build/four_bit.py) and may be one of several experts'.
//
// A block makes 16 OUTPUT_TILES outputs for 8 ROW_TILES rows. Its warps take the chunks of the inputs in turn, and
// their sums are added in order, so a row's bits depend neither on those two sizes nor on its neighbours.
//
// Defined by the launcher: INPUTS, OUTPUTS, GROUP (0 for weights of type Scalar), OUTPUT_TILES, ROW_TILES.
#include <common.cuh>
#include <runs.cuh>

#define WARPS 8
#define THREADS (32 * WARPS)
#define CHUNK 128
#define GROUPS (INPUTS / (GROUP ? GROUP : INPUTS))

struct Matrix {
  const void* weights;
  const Scalar* scales;
  const unsigned char* zeros;

  __device__ int zero(i64 output, int input) const {
    int group = input / (INPUTS / GROUPS);
    return zeros[output * ((GROUPS + 1) / 2) + group / 2] >> group % 2 * 4 & 15;
  }
  __device__ Scalar scale(i64 output, int input) const { return scales[output * GROUPS + input / (INPUTS / GROUPS)]; }
};

// A lane holds the sums of outputs lane / 4 and lane / 4 + 8, for rows 2 (lane % 4) + {0, 1}, of each pair of tiles.
typedef float Sums[OUTPUT_TILES][ROW_TILES][4];

#if SCALAR == 0
// Tensor cores would round fp32 to TF32, so this type takes plain arithmetic in the same layout.
__device__ inline void add_chunk(Sums& sums, const Matrix& matrix, const i64 (&outputs)[OUTPUT_TILES][2],
                                 const float* const* rows, int row_count, int start) {
  for (int input = start; input < min(start + CHUNK, INPUTS); ++input) {
#pragma unroll
    for (int i = 0; i < 2 * OUTPUT_TILES; ++i) {
      i64 output = outputs[i / 2][i % 2], at = output * INPUTS + input;
      float weight;
      if (GROUP) {
        int nibble = ((const unsigned char*)matrix.weights)[at / 2] >> input % 2 * 4 & 15;
        weight = (nibble - matrix.zero(output, input)) * matrix.scale(output, input);
      } else {
        weight = ((const float*)matrix.weights)[at];
      }
#pragma unroll
      for (int j = 0; j < 2 * ROW_TILES; ++j) {
        int row = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
        float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        if (row < row_count) sum = fmaf(weight, rows[row][input], sum);
      }
    }
  }
}
#else
struct alignas(16) Words {
  u32 at[4];
};

// The power of two whose last place is 1. With a nibble in its low bits, it is that power plus the nibble.
#define UNIT_PLACES (SCALAR == 1 ? 0x64006400u : 0x43004300u)
#define ONES (SCALAR == 1 ? 0x3c003c00u : 0x3f803f80u)
#define SIGNS 0x80008000u

// A sum does not care which input sits at which place of a fragment, so long as both sides agree. So each lane reads
// whole words of weights and of x straight from memory: 32 inputs of a chunk, in four pieces of eight.
__device__ inline void add_chunk(Sums& sums, const Matrix& matrix, const i64 (&outputs)[OUTPUT_TILES][2],
                                 const Scalar* const* rows, int row_count, int start) {
  int first = start + threadIdx.x % 4 * (GROUP ? 32 : 8);
  Words nibbles[OUTPUT_TILES][2] = {};
  u32 minus_zeros[OUTPUT_TILES][2] = {}, scales[OUTPUT_TILES][2] = {};
  if (GROUP && first < INPUTS) {
#pragma unroll
    for (int i = 0; i < 2 * OUTPUT_TILES; ++i) {
      i64 output = outputs[i / 2][i % 2];
      nibbles[i / 2][i % 2] = ((const Words*)matrix.weights)[(output * INPUTS + first) / 32];
      minus_zeros[i / 2][i % 2] = matrix.zero(output, first) * 0x10001u | UNIT_PLACES | SIGNS;
      scales[i / 2][i % 2] = matrix.scale(output, first) * 0x10001u;
    }
  }
#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
    int input = first + piece * (GROUP ? 8 : 32);
    u32 a[OUTPUT_TILES][2][4];
#pragma unroll
    for (int i = 0; i < 2 * OUTPUT_TILES; ++i) {
      Words pairs = {};
      if (!GROUP && input < INPUTS) pairs = ((const Words*)matrix.weights)[(outputs[i / 2][i % 2] * INPUTS + input) / 8];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        if (GROUP) {  // inputs p and p + 4 of the piece
          u32 raised = (nibbles[i / 2][i % 2].at[piece] >> 4 * p & 0x000f000fu) | UNIT_PLACES;
          pairs.at[p] = fma_halves(fma_halves(raised, ONES, minus_zeros[i / 2][i % 2]), scales[i / 2][i % 2], SIGNS);
        }
        a[i / 2][p / 2][p % 2 * 2 + i % 2] = pairs.at[p];
      }
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      if (8 * tile >= row_count) continue;
      Words x = input < INPUTS ? *(const Words*)(rows[8 * tile + threadIdx.x % 32 / 4] + input) : Words{}, b = x;
      if (GROUP) {
#pragma unroll
        for (int p = 0; p < 4; ++p)
          b.at[p] = (x.at[p / 2] >> p % 2 * 16 & 0xffffu) | (x.at[p / 2 + 2] >> p % 2 * 16) << 16;
      }
#pragma unroll
      for (int i = 0; i < 2 * OUTPUT_TILES; ++i) mma(sums[i / 2][tile], a[i / 2][i % 2], b.at[i % 2 * 2], b.at[i % 2 * 2 + 1]);
    }
  }
}
#endif

// Without `runs`, the rows are x's first `count`. With them, they are pairs: pair p reads row p / fan_out of x, and
// writes row p of out. `wide_out` takes the place of `out` for a result in fp32.
extern "C" __global__ void __launch_bounds__(THREADS)
    product(const Scalar* x, const void* weights, const Scalar* scales, const unsigned char* zeros, const Scalar* bias,
            i64 count, const Run* runs, const int* pairs, i64 fan_out, Scalar* out, float* wide_out) {
  constexpr int BLOCK_OUTPUTS = 16 * OUTPUT_TILES, BLOCK_ROWS = 8 * ROW_TILES;
  constexpr int ACROSS = (OUTPUTS + BLOCK_OUTPUTS - 1) / BLOCK_OUTPUTS;
  __shared__ const Scalar* rows[BLOCK_ROWS];
  __shared__ float totals[BLOCK_ROWS][BLOCK_OUTPUTS + 1];
  int index = blockIdx.x / ACROSS, first_output = blockIdx.x % ACROSS * BLOCK_OUTPUTS, lane = threadIdx.x % 32;
  Run run = runs ? runs[index] : Run{0, index * BLOCK_ROWS, min((int)count - index * BLOCK_ROWS, BLOCK_ROWS)};
  if (run.count == 0) return;
  auto row_at = [&](int row) -> i64 { return runs ? pairs[run.first + row] : run.first + row; };

  // Rows and outputs past the end repeat the last one, and are not written.
  if (threadIdx.x < BLOCK_ROWS) rows[threadIdx.x] = x + row_at(min((int)threadIdx.x, run.count - 1)) / fan_out * INPUTS;
  i64 outputs[OUTPUT_TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * OUTPUT_TILES; ++i)
    outputs[i / 2][i % 2] = (i64)run.expert * OUTPUTS + min(first_output + 8 * i + lane / 4, OUTPUTS - 1);
  __syncthreads();

  Sums sums = {};
  constexpr int IN_FLIGHT = OUTPUT_TILES == 1 ? 4 : 1;  // few rows wait on memory, and have registers to spare
#pragma unroll IN_FLIGHT
  for (int start = threadIdx.x / 32 * CHUNK; start < INPUTS; start += WARPS * CHUNK)
    add_chunk(sums, {weights, scales, zeros}, outputs, rows, run.count, start);

  for (int warp = 0; warp < WARPS && warp * CHUNK < INPUTS; ++warp) {
    if (threadIdx.x / 32 == warp) {
#pragma unroll
      for (int i = 0; i < OUTPUT_TILES * ROW_TILES * 4; ++i) {
        int across = i / 4 / ROW_TILES, down = i / 4 % ROW_TILES;
        float& total = totals[8 * down + lane % 4 * 2 + i % 2][16 * across + i % 4 / 2 * 8 + lane / 4];
        total = warp ? total + sums[across][down][i % 4] : sums[across][down][i % 4];
      }
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < run.count * BLOCK_OUTPUTS; i += THREADS) {
    int row = i / BLOCK_OUTPUTS, output = first_output + i % BLOCK_OUTPUTS;
    if (output >= OUTPUTS) continue;
    float total = totals[row][i % BLOCK_OUTPUTS] + (bias ? widen(bias[output]) : 0.0f);
    if (wide_out)
      wide_out[row_at(row) * OUTPUTS + output] = total;
    else
      out[row_at(row) * OUTPUTS + output] = narrow(total);
  }
}

// Puts a row's inputs in the order that its matrix keeps them. One block per row of `out`.
extern "C" __global__ void reorder(const Scalar* x, const int* orders, const int* expert_of, i64 fan_out, Scalar* out) {
  const int* order = orders + (expert_of ? (i64)expert_of[blockIdx.x] * INPUTS : 0);
  for (int i = threadIdx.x; i < INPUTS; i += blockDim.x)
    out[(i64)blockIdx.x * INPUTS + i] = x[blockIdx.x / fan_out * INPUTS + order[i]];
}
