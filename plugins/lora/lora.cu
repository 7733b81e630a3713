// out += x A^T B^T, where each row has an adapter of its own or none. The first product shrinks, the second expands.
//
// A block serves one tile: up to 16 rows that share a slot. The order of each sum follows from the linear's shape and
// the adapter's ranks alone, so a row's bits depend on neither its slot, nor its tile, nor the other rows.
// A row with no adapter is in no tile. Grids are sized for the most that a step can need, and spare blocks leave at once.
//
// A block reads each operand once, so they go from global memory straight to registers. mma does not mind which input
// is which, as long as both operands agree, so each lane takes adjacent ones in a single load.
// In the sums, as mma lays them out, a lane holds rows lane / 4 + {0, 8} of columns 2 (lane % 4) + {0, 1}.
// Tensor cores would round fp32 to TF32, so fp32 gets the same sums by plain FMA.
//
// Defined by the launcher: ALIGNED (whether every linear's inputs and outputs are multiples of 8).
#include <common.cuh>

constexpr int WARPS = THREADS / 32;
constexpr int SHRUNK_SIZE = TILE_ROWS * GROUP_RANKS;  // `shrunk` is [tiles, max_groups, TILE_ROWS, GROUP_RANKS]
static_assert(SHRUNK_SIZE == THREADS && CHUNK == 32, "a thread for each shrunk value, and a lane for 8 of a chunk");

struct Tile {
  int slot;
  int rows[TILE_ROWS];
};
struct TilePlan {
  int num_tiles;
  __device__ const Tile& tile(int index) const { return ((const Tile*)(this + 1))[index]; }
};

template <int COUNT>
struct alignas(COUNT * sizeof(Scalar) < 16 ? COUNT * sizeof(Scalar) : 16) Run {
  Scalar at[COUNT];
#if SCALAR != FLOAT32
  __device__ u32 pair(int index) const { return ((const u32*)at)[index]; }
#endif
};

// Eight values of a row of x or of out. What lies outside the matrix reads as zero.
__device__ inline Run<8> load_eight(const Scalar* matrix, int width, int row, int column) {
  Run<8> run = {};
  if (row == NO_ROW || column >= width) return run;
  const Scalar* from = matrix + (i64)row * width + column;
  if (ALIGNED) return *(const Run<8>*)from;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (column + i < width) run.at[i] = from[i];
  }
  return run;
}

__device__ inline void store_eight(Scalar* matrix, int width, int row, int column, const Run<8>& run) {
  if (row == NO_ROW || column >= width) return;
  Scalar* to = matrix + (i64)row * width + column;
  if (ALIGNED) {
    *(Run<8>*)to = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (column + i < width) to[i] = run.at[i];
  }
}

#if SCALAR == FLOAT32
template <int COUNT>
__device__ inline void add_products(float& sum, const Run<COUNT>& left, const Run<COUNT>& right) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sum = fmaf(left.at[i], right.at[i], sum);
}

// Adds the warp's chunks of the inputs: every WARPS-th one. sums[j] has ranks 8 j to 8 j + 7 of the group `a`.
__device__ inline void shrink_chunks(float (&sums)[2][4], const Scalar* x, const int (&rows)[2], int inputs,
                                     const Scalar* a, int padded_inputs) {
  int lane = threadIdx.x % 32;
  for (int chunk = threadIdx.x / 32 * CHUNK; chunk < inputs; chunk += WARPS * CHUNK) {
#pragma unroll 1
    for (int input = chunk; input < chunk + CHUNK; input += 8) {
      Run<8> values[2] = {load_eight(x, inputs, rows[0], input), load_eight(x, inputs, rows[1], input)};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Run<8> weights = *(const Run<8>*)(a + (j / 2 * 8 + lane % 4 * 2 + j % 2) * padded_inputs + input);
        add_products(sums[j / 2][j % 2], values[0], weights);
        add_products(sums[j / 2][j % 2 + 2], values[1], weights);
      }
    }
  }
}
#else
__device__ inline void shrink_chunks(float (&sums)[2][4], const Scalar* x, const int (&rows)[2], int inputs,
                                     const Scalar* a, int padded_inputs) {
  constexpr int AHEAD = ALIGNED ? 4 : 1;  // chunks whose loads are all in flight before the first is used
  int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = threadIdx.x / 32 * CHUNK; first < inputs; first += AHEAD * WARPS * CHUNK) {
    Run<8> values[AHEAD][2], weights[AHEAD][2] = {};
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) {
      int input = first + step * WARPS * CHUNK + lane % 4 * 8;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        values[step][j] = load_eight(x, inputs, rows[j], input);
        if (input < inputs) weights[step][j] = *(const Run<8>*)(a + (8 * j + lane / 4) * padded_inputs + input);
      }
    }
    __syncwarp();  // lanes load different amounts, and mma needs them all
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) {
      if (first + step * WARPS * CHUNK >= inputs) break;
      const Run<8>& upper = values[step][0];
      const Run<8>& lower = values[step][1];
#pragma unroll
      for (int at = 0; at < 4; at += 2) {
        u32 left[4] = {upper.pair(at), lower.pair(at), upper.pair(at + 1), lower.pair(at + 1)};
#pragma unroll
        for (int j = 0; j < 2; ++j) mma(sums[j], left, weights[step][j].pair(at), weights[step][j].pair(at + 1));
      }
    }
  }
}
#endif

// A block takes one group of ranks for one tile. Its warps share out the inputs, and their sums are added in order.
extern "C" __global__ void __launch_bounds__(THREADS)
    lora_shrink(const TilePlan* plan, const SlotPart* parts, i64 parts_per_slot, const Scalar* matrices,
                i64 elements_per_slot, i64 max_groups, const Scalar* x, i64 inputs, Scalar* shrunk) {
  int tile_index = blockIdx.x / (u32)max_groups;
  int group = blockIdx.x % (u32)max_groups;
  int lane = threadIdx.x % 32;
  const Tile& tile = plan->tile(tile_index);
  int slot = tile.slot;
  int rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]};
  if (tile_index >= plan->num_tiles) return;

  int padded_inputs = (inputs + CHUNK - 1) / CHUNK * CHUNK;
  i64 a_at = -1;
#pragma unroll
  for (int index = 0; index < MAX_PARTS; ++index) {
    SlotPart part = parts[slot * parts_per_slot + index];
    if (part.first_group <= group && group < part.end_group)
      a_at = (i64)part.a_at * MATRIX_UNIT + (i64)(group - part.first_group) * GROUP_RANKS * padded_inputs;
  }
  if (a_at < 0) return;

  float sums[2][4] = {};
  shrink_chunks(sums, x, rows, inputs, matrices + slot * elements_per_slot + a_at, padded_inputs);

  __shared__ float by_warp[WARPS][SHRUNK_SIZE];
#pragma unroll
  for (int j = 0; j < 2; ++j) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      by_warp[threadIdx.x / 32][(lane / 4 + i / 2 * 8) * GROUP_RANKS + 8 * j + lane % 4 * 2 + i % 2] = sums[j][i];
  }
  __syncthreads();
  float total = by_warp[0][threadIdx.x];
#pragma unroll
  for (int warp = 1; warp < WARPS; ++warp) total += by_warp[warp][threadIdx.x];
  shrunk[(i64)blockIdx.x * SHRUNK_SIZE + threadIdx.x] = to_scalar(total);
}

// Adds one group of ranks to a warp's chunk of outputs, which starts at row `first` of `b`. `b` has `length` rows.
// Column c of sums[j] is output 8 (c / 2) + 2 j + c % 2 of the chunk, so that a lane ends with 8 adjacent outputs.
__device__ inline void expand_group(float (&sums)[4][4], const Scalar* shrunk, const Scalar* b, int first, int length) {
  int lane = threadIdx.x % 32;
#if SCALAR == FLOAT32
  using Ranks = Run<GROUP_RANKS>;
  Ranks values[2] = {((const Ranks*)shrunk)[lane / 4], ((const Ranks*)shrunk)[lane / 4 + 8]};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    int output = first + lane % 4 * 8 + i;
    if (output < 0 || output >= length) continue;
    Ranks weights = ((const Ranks*)b)[output];
    add_products(sums[i / 2][i % 2], values[0], weights);
    add_products(sums[i / 2][i % 2 + 2], values[1], weights);
  }
#else
  Run<4> upper = ((const Run<4>*)shrunk)[lane];
  Run<4> lower = ((const Run<4>*)shrunk)[lane + 32];
  Run<4> weights[4] = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    int output = first + lane / 8 * 8 + 2 * j + lane / 4 % 2;
    if (0 <= output && output < length) weights[j] = ((const Run<4>*)b)[4 * output + lane % 4];
  }
  __syncwarp();
  u32 left[4] = {upper.pair(0), lower.pair(0), upper.pair(1), lower.pair(1)};
#pragma unroll
  for (int j = 0; j < 4; ++j) mma(sums[j], left, weights[j].pair(0), weights[j].pair(1));
#endif
}

// A warp takes one chunk of outputs for one tile. A chunk may lie in several parts, or in none.
extern "C" __global__ void __launch_bounds__(THREADS)
    lora_expand(const TilePlan* plan, const SlotPart* parts, i64 parts_per_slot, const Scalar* matrices,
                i64 elements_per_slot, i64 max_groups, const Scalar* shrunk, i64 outputs, Scalar* out) {
  u32 blocks_across = (outputs + WARPS * CHUNK - 1) / (WARPS * CHUNK);
  int tile_index = blockIdx.x / blocks_across;
  int first_output = (blockIdx.x % blocks_across * WARPS + threadIdx.x / 32) * CHUNK;
  int lane = threadIdx.x % 32;
  const Tile& tile = plan->tile(tile_index);
  int slot = tile.slot;
  int rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]};
  if (tile_index >= plan->num_tiles) return;

  parts += slot * parts_per_slot;
  u32 own_parts = 0;  // a bit for each part that overlaps the chunk
#pragma unroll
  for (int index = 0; index < MAX_PARTS; ++index) {
    SlotPart part = parts[index];
    own_parts |= ((part.first_output < first_output + CHUNK) & (first_output < part.end_output)) << index;
  }
  if (!own_parts) return;

  int column = first_output + lane % 4 * 8;
  Run<8> results[2] = {load_eight(out, outputs, rows[0], column), load_eight(out, outputs, rows[1], column)};
  float sums[4][4] = {};
#pragma unroll 1
  for (; own_parts; own_parts &= own_parts - 1) {
    SlotPart part = parts[__ffs(own_parts) - 1];
    int length = part.end_output - part.first_output;
    const Scalar* b = matrices + slot * elements_per_slot + (i64)part.b_at * MATRIX_UNIT;
#pragma unroll 1
    for (int group = part.first_group; group < part.end_group; ++group) {
      const Scalar* values = shrunk + (tile_index * max_groups + group) * SHRUNK_SIZE;
      expand_group(sums, values, b, first_output - part.first_output, length);
      b += length * GROUP_RANKS;
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      results[half].at[i] = to_scalar(to_float(results[half].at[i]) + sums[i / 2][2 * half + i % 2]);
    store_eight(out, outputs, rows[half], column, results[half]);
  }
}
