// Where attention keeps things: in the K/V cache, in shared memory and in a warp's registers.
#pragma once

#include <common.cuh>

constexpr int GROUP = HEADS / KV_HEADS;  // query heads for each K/V head

// The K/V cache is [slots, 2, KV_HEADS, PADDED_DIM]: a slot holds a token's keys and then its values.
// A latent's slot is one key, whose last columns are the value.
constexpr int VALUE_DIM = LATENT_DIM ? LATENT_DIM : HEAD_DIM;
constexpr int VALUES_AT = LATENT_DIM ? PADDED_DIM - HEAD_SLICES * SLICE_DIM : KV_HEADS * PADDED_DIM;
constexpr i64 SLOT_SIZE = LATENT_DIM ? PADDED_DIM : 2 * VALUES_AT;
constexpr int SLICES = KV_HEADS * HEAD_SLICES;  // a slot's values are these, end to end

// Where a stored query or key has dimension `d`. A latent has padding after RoPE's dimensions, which aligns its value.
constexpr int LATENT_GAP = LATENT_DIM ? VALUES_AT - 2 * ROTARY_PAIRS : 0;
__device__ inline int column_of(int d) { return d < 2 * ROTARY_PAIRS ? d : d + LATENT_GAP; }

// The reverse. For padding it gives HEAD_DIM or more.
__device__ inline int dimension_in(int column) {
  if (!LATENT_GAP || column < 2 * ROTARY_PAIRS) return column;
  return column < VALUES_AT ? HEAD_DIM : column - LATENT_GAP;
}

// The index in [tokens, HEADS] of a query row. Row r is head r % GROUP of token r / GROUP, for a given K/V head.
__device__ inline int query_index(u32 row, int kv_head) { return row / GROUP * HEADS + kv_head * GROUP + row % GROUP; }

// In shared memory, a matrix of queries, keys or values is cut into panels. A panel holds 128 bytes of every row.
// A piece is 16 bytes of one row, which is what one asynchronous copy moves.
constexpr int PIECE_BYTES = 16;
constexpr int PIECE_COLUMNS = PIECE_BYTES / sizeof(Scalar);
constexpr int PIECES = PADDED_DIM / PIECE_COLUMNS;  // of a query or a key
constexpr int SLICE_PIECES = SLICE_DIM / PIECE_COLUMNS;

// A swizzle: each row stores its pieces in a different order, so reading one piece of eight rows has no bank conflicts.
__device__ inline u32 offset_in_panel(u32 row, u32 piece) {
  return row * PANEL_ROW_BYTES + (piece ^ row % 8) * PIECE_BYTES;
}

template <int ROWS>
struct SharedMatrix {
  char* start;

  // The address of row `row + own_row`, piece `piece + own_piece`, given `own = offset_in_panel(own_row, own_piece)`.
  // Neither sum may produce a carry in its lowest three bits. `own` depends on the thread, while `row` and `piece` are
  // usually constants. So a thread keeps few addresses in registers.
  __device__ Scalar* at(u32 row, u32 piece, u32 own = 0) const {
    u32 panel_row = piece / 8 * ROWS + row;
    return (Scalar*)(start + (own ^ (piece ^ row) % 8 * PIECE_BYTES) + panel_row * PANEL_ROW_BYTES);
  }
};

// Copies scattered rows from global to shared memory, in passes. In a pass, eight threads share each row.
template <int WARPS, int ROWS>
struct RowCopier {
  static constexpr int PASS_ROWS = 4 * WARPS;
  static constexpr int NUM_SOURCES = (ROWS / PASS_ROWS + 7) / 8;
  // Each of the eight threads holds the source row of every eighth pass, and hands it to the others by a shuffle.
  u32 sources[NUM_SOURCES];

  template <typename SourceOf>
  __device__ __forceinline__ void locate(SourceOf source_of) {
#pragma unroll
    for (int i = 0; i < NUM_SOURCES; ++i)
      sources[i] = source_of((8 * i + threadIdx.x % 8) * PASS_ROWS + threadIdx.x / 8);
  }

  // A source row starts at `from + source * stride`. Its `first_piece` becomes the first of the matrix.
  __device__ __forceinline__ void copy(SharedMatrix<ROWS> to, const Scalar* from, u32 stride, int row_begin,
                                       int row_end, int first_piece, int num_pieces) const {
    u32 own_piece = threadIdx.x % 8;
    u32 own = offset_in_panel(threadIdx.x / 8, own_piece);
    const char* own_from = (const char*)from + own_piece * PIECE_BYTES;
#pragma unroll
    for (int pass = row_begin / PASS_ROWS; pass < row_end / PASS_ROWS; ++pass) {
      u32 source = __shfl_sync(ALL_LANES, sources[pass / 8], pass % 8, 8);
      const char* row = strided(own_from, source, stride * sizeof(Scalar));
#pragma unroll
      for (int piece = 0; piece < num_pieces; piece += 8) {
        if (piece + own_piece < num_pieces)
          copy_async(to.at(pass * PASS_ROWS, piece, own), row + (first_piece + piece) * PIECE_BYTES);
      }
    }
  }
};

// A warp's matrix of 16 * TILES rows, in registers, in the layout of mma's results.
// A lane holds one of every eight rows, and in those rows two of every eight columns.
template <int TILES, int COLUMNS>
struct Fragments {
  float of[TILES][COLUMNS / 8][4];

  __device__ float& at(int lane_row, int lane_column) {
    return of[lane_row / 2][lane_column / 2][lane_row % 2 * 2 + lane_column % 2];
  }
};

// From a lane's own numbering of its rows and columns to the warp's.
__device__ inline int row_in_warp(int lane_row) { return lane_row * 8 + threadIdx.x % 32 / 4; }
__device__ inline int column_in_warp(int lane_column) {
  return lane_column / 2 * 8 + lane_column % 2 + threadIdx.x % 4 * 2;
}
