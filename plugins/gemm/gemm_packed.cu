// The custom GEMM for packed weights in half precision. Weights are loaded into registers and dequantised there.
//
// The inputs are cut into chunks of CHUNK, and the chunks form SLICES slices. Each slice is summed in order,
// and then the slices' sums are added in order. With few rows, each warp of a block takes one slice, so that even a
// matrix with few outputs keeps the memory busy. With many rows, each warp takes every slice in turn, and the warps
// share x through shared memory.
//
// Defined by the launcher: INPUTS, the matrix's number of inputs.
#include <gemm/formats.cuh>

#define CHUNK 128
#define CHUNKS ((INPUTS + CHUNK - 1) / CHUNK)
#define SLICES 8
#define SLICE_CHUNKS ((CHUNKS + SLICES - 1) / SLICES)
#define THREADS (32 * SLICES)

// The first input of a chunk that this lane reads. mma's inputs may be in any order, if x and the weights agree.
// So a lane takes 32 consecutive inputs, in four pieces of eight, and can read whole words of both.
__device__ inline int lane_input(int chunk) { return chunk * CHUNK + threadIdx.x % 4 * 32; }

// A lane's weights in one chunk, as they are stored: those of outputs lane / 4 + 8 i.
template <int OUTPUT_TILES>
struct ChunkWeights {
  Span spans[2 * OUTPUT_TILES];
};

// Where an output's weights start, in spans. Outputs past the end repeat the tile's first, and are never written.
template <typename Tile>
__device__ inline u32 row_start(const Tile& tile, int output) {
  return (u32)tile.weight_row(tile.has_output(output) ? output : 0) * ROW_SPANS;
}

// Reads a warp's weights one chunk ahead of their use, which hides the wait for memory.
// The lane's i-th output starts at row_starts[STRIDE * i].
template <int OUTPUT_TILES, int STRIDE>
struct WeightReader {
  const Gemm& gemm;
  const u32* row_starts;
  ChunkWeights<OUTPUT_TILES> ahead;

  __device__ WeightReader(const Gemm& gemm, const u32* row_starts, int first_chunk)
      : gemm(gemm), row_starts(row_starts) {
    read(first_chunk);
  }

  // Past the end of the inputs it reads the last weights again, and x is zero.
  __device__ void read(int chunk) {
    u32 span_in_row = min(lane_input(chunk) / 32, ROW_SPANS - 1);
#pragma unroll
    for (int i = 0; i < 2 * OUTPUT_TILES; ++i) ahead.spans[i].read(gemm, row_starts[STRIDE * i], span_in_row);
  }
};

// Adds one chunk to a warp's sums. read_x(down, piece) gives the lane's piece of row 8 down + lane / 4.
// Chunks must be added in order, up to `end`. The next one's weights start to load before piece READ_AHEAD_AT.
template <int READ_AHEAD_AT, int OUTPUT_TILES, int ROW_TILES, typename Reader, typename ReadX>
__device__ __forceinline__ void add_chunk(Sums<OUTPUT_TILES, ROW_TILES>& sums, Reader& reader, int chunk, int end,
                                          ReadX read_x) {
  ChunkWeights<OUTPUT_TILES> weights = reader.ahead;
  if (READ_AHEAD_AT == 0 && chunk + 1 < end) reader.read(chunk + 1);
  __syncwarp();  // mma needs every lane, also those past the end of the inputs
  Dequantiser dequantisers[2 * OUTPUT_TILES];
#pragma unroll
  for (int i = 0; i < 2 * OUTPUT_TILES; ++i) dequantisers[i].prepare(weights.spans[i], lane_input(chunk));
#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
    if (piece > 0 && piece == READ_AHEAD_AT && chunk + 1 < end) reader.read(chunk + 1);
    u32 a[2][OUTPUT_TILES][4];  // for two mma, of two pairs each
#pragma unroll
    for (int i = 0; i < 2 * OUTPUT_TILES; ++i) {
      Words pairs = dequantisers[i](weights.spans[i], piece);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) a[pair / 2][i / 2][pair % 2 * 2 + i % 2] = pairs.at[pair];
    }
#pragma unroll
    for (int down = 0; down < ROW_TILES; ++down) {
      Words x = read_x(down, piece);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int across = 0; across < OUTPUT_TILES; ++across)
          mma(sums[across][down], a[half][across], x.at[2 * half], x.at[2 * half + 1]);
      }
    }
  }
}

// For few rows: each warp sums one slice.
template <int OUTPUTS, int ROWS>
__device__ __forceinline__ void multiply_in_slices(const Gemm& gemm) {
  constexpr int OUTPUT_TILES = OUTPUTS / 16;
  constexpr int ROW_TILES = ROWS / 8;
  OutTile<OUTPUTS, ROWS> tile(gemm);
  if (!tile.has_row(0)) return;
  int slice = threadIdx.x / 32;
  int end = min((slice + 1) * SLICE_CHUNKS, CHUNKS);
  u32 row_starts[2 * OUTPUT_TILES];
#pragma unroll
  for (int i = 0; i < 2 * OUTPUT_TILES; ++i) row_starts[i] = row_start(tile, 8 * i + threadIdx.x % 32 / 4);
  WeightReader<OUTPUT_TILES, 1> reader(gemm, row_starts, slice * SLICE_CHUNKS);
  const Scalar* x_rows[ROW_TILES];
#pragma unroll
  for (int down = 0; down < ROW_TILES; ++down) {
    int row = 8 * down + threadIdx.x % 32 / 4;
    x_rows[down] = gemm.x + (i64)tile.x_row(tile.has_row(row) ? row : 0) * INPUTS;
  }

  Sums<OUTPUT_TILES, ROW_TILES> sums = {};
#pragma unroll 1
  for (int chunk = slice * SLICE_CHUNKS; chunk < end; ++chunk) {
    Words x[ROW_TILES][4] = {};
    if (INPUTS % CHUNK == 0 || lane_input(chunk) < INPUTS) {
#pragma unroll
      for (int i = 0; i < 4 * ROW_TILES; ++i)
        x[i / 4][i % 4] = ((const Words*)(x_rows[i / 4] + lane_input(chunk)))[i % 4];
    }
    add_chunk<0>(sums, reader, chunk, end, [&](int down, int piece) { return x[down][piece]; });
  }

  float* staged = (float*)dynamic_shared();
  tile.stage(staged + slice * tile.FLOATS, sums, 0, 0);
  __syncthreads();
  tile.template write<THREADS, SLICES>(staged);
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_16x8(GEMM_PARAMETERS) {
  multiply_in_slices<16, 8>(GEMM_ARGUMENTS);
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_16x16(GEMM_PARAMETERS) {
  multiply_in_slices<16, 16>(GEMM_ARGUMENTS);
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_32x32(GEMM_PARAMETERS) {
  multiply_in_slices<32, 32>(GEMM_ARGUMENTS);
}

// For many rows. The warps form a grid: four across the outputs, and two down the rows.
extern "C" __global__ void __launch_bounds__(THREADS) gemm_128x128(GEMM_PARAMETERS) {
  constexpr int OUTPUT_TILES = 2;
  constexpr int ROW_TILES = 8;
  constexpr int STAGES = 3;
  constexpr int READ_AHEAD_AT = FORMAT == FP8 ? 2 : 0;  // the registers cannot hold two whole chunks of bytes
  using XTile = InTile<128, CHUNK / UNIT, THREADS>;

  Gemm gemm = GEMM_ARGUMENTS;
  OutTile<128, 128> tile(gemm);
  if (!tile.has_row(0)) return;
  // The sums leave no registers for these.
  __shared__ int x_rows[128];
  __shared__ u32 row_starts[128];
  if (threadIdx.x < 128) {
    x_rows[threadIdx.x] = tile.has_row(threadIdx.x) ? tile.x_row(threadIdx.x) : -1;
    row_starts[threadIdx.x] = row_start(tile, threadIdx.x);
  }
  __syncthreads();
  int lane = threadIdx.x % 32;
  int warp_output = threadIdx.x / 32 % 4 * 16 * OUTPUT_TILES;
  int warp_row = threadIdx.x / 32 / 4 * 8 * ROW_TILES;
  bool has_work = tile.has_output(warp_output) && tile.has_row(warp_row);
  WeightReader<OUTPUT_TILES, 8> reader(gemm, row_starts + warp_output + lane / 4, 0);

  Sums<OUTPUT_TILES, ROW_TILES> totals = {};
  Sums<OUTPUT_TILES, ROW_TILES> sums = {};
  auto load = [&](char* stage, int chunk) {
    XTile([&](int row) { return x_rows[row]; }).copy(stage, chunk, gemm.x, INPUTS);
  };
  auto compute = [&](const char* stage, int chunk) {
    if (!has_work) return;
    add_chunk<READ_AHEAD_AT>(sums, reader, chunk, CHUNKS, [&](int down, int piece) {
      const char* rows = stage + (warp_row + 8 * down) * XTile::ROW_BYTES;
      return *(const Words*)(rows + XTile::offset(lane / 4, lane % 4 * 4 + piece));
    });
    // At the end of a slice, its sums move into the totals.
    if ((chunk + 1) % SLICE_CHUNKS != 0 && chunk + 1 < CHUNKS) return;
#pragma unroll
    for (int i = 0; i < OUTPUT_TILES * ROW_TILES * 4; ++i) {
      float& sum = sums[i / 4 / ROW_TILES][i / 4 % ROW_TILES][i % 4];
      totals[i / 4 / ROW_TILES][i / 4 % ROW_TILES][i % 4] += sum;
      sum = 0.0f;
    }
  };
  pipeline<STAGES, XTile::BYTES>(CHUNKS, load, compute);

  float* staged = (float*)dynamic_shared();
  tile.stage(staged, totals, warp_output, warp_row);
  __syncthreads();
  tile.write<THREADS, 1>(staged);
}
