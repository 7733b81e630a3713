// Attention's two GEMMs for one warp: queries times keys, and softmax weights times values.
// Each adds its terms in ascending order.
//
// Keys and values are loaded in parts. A part is a range of columns of one split.
// Only the first `num_keys` keys are read.
#pragma once

#include <attention/layout.cuh>

constexpr int PART_PIECES = PART_BYTES / SPLIT_KEYS / PIECE_BYTES;
constexpr int VALUE_PARTS = (SLICE_PIECES + PART_PIECES - 1) / PART_PIECES;
// With full parts of keys, the compiler spills registers in attend_narrow for heads of several slices.
constexpr int MAX_KEY_PIECES = HEAD_SLICES > 1 ? PART_PIECES * 3 / 4 : PART_PIECES;
// The main loop needs an even number of parts. If the keys have to take an extra one, all theirs are made narrower.
constexpr int MIN_KEY_PARTS = (PIECES + MAX_KEY_PIECES - 1) / MAX_KEY_PIECES;
constexpr int KEY_PARTS = MIN_KEY_PARTS + (MIN_KEY_PARTS + VALUE_PARTS) % 2;
constexpr int KEY_PART_PIECES =
    KEY_PARTS == MIN_KEY_PARTS ? MAX_KEY_PIECES : (PIECES + 2 * KEY_PARTS - 1) / (2 * KEY_PARTS) * 2;
constexpr int PARTS = KEY_PARTS + VALUE_PARTS;
using Part = SharedMatrix<SPLIT_KEYS>;

template <int TILES>
using Scores = Fragments<TILES, SPLIT_KEYS>;

// Values are multiplied a strip of columns at a time, which limits the registers that the sums need.
constexpr int STRIP_PIECES = SCALAR != FLOAT32 && SLICE_PIECES % 4 == 0 && SLICE_DIM <= 128 ? 4 : 2;
constexpr int STRIP_COLUMNS = STRIP_PIECES * PIECE_COLUMNS;

template <int TILES>
using Strip = Fragments<TILES, STRIP_COLUMNS>;

#if SCALAR == FLOAT32
// Tensor cores would round fp32 to TF32, so fp32 uses plain FMA, in the same register layout.

template <int TILES, int ROWS>
__device__ __forceinline__ void multiply_keys(Scores<TILES>& scores, SharedMatrix<ROWS> queries, int first_row,
                                              Part keys, int part, int num_keys) {
  int first_piece = part * KEY_PART_PIECES;
#pragma unroll 1
  for (int piece = 0; piece < min(KEY_PART_PIECES, PIECES - first_piece); ++piece) {
    float4 q[2 * TILES];
#pragma unroll
    for (int row = 0; row < 2 * TILES; ++row)
      q[row] = *(const float4*)queries.at(first_row + row_in_warp(row), first_piece + piece);
#pragma unroll
    for (int column = 0; column < num_keys / 4; ++column) {
      float4 k = *(const float4*)(keys.at(column_in_warp(column % 2), piece) +
                                  column / 2 * 8 * PANEL_ROW_BYTES / sizeof(float));
#pragma unroll
      for (int row = 0; row < 2 * TILES; ++row) {
        float& score = scores.at(row, column);
        score = fmaf(q[row].x, k.x, score);
        score = fmaf(q[row].y, k.y, score);
        score = fmaf(q[row].z, k.z, score);
        score = fmaf(q[row].w, k.w, score);
      }
    }
  }
}

template <int TILES>
struct Weights {
  float of[SPLIT_KEYS / 4][2 * TILES];  // in local memory, so that the loop over keys need not be unrolled

  __device__ void set(int row, int column, float low, float high) {
    of[column][row] = low;
    of[column + 1][row] = high;
  }
};

// Each lane sums all the strip's columns over the keys whose weights it holds. Then the four lanes of a row add up.
template <int TILES>
__device__ __forceinline__ Strip<TILES> multiply_values(const Weights<TILES>& weights, Part values, int piece,
                                                        int num_keys) {
  float sums[2 * TILES][STRIP_COLUMNS] = {};
#pragma unroll 1
  for (int column = 0; column < num_keys / 4; ++column) {
    float4 low = *(const float4*)values.at(column_in_warp(column), piece);
    float4 high = *(const float4*)values.at(column_in_warp(column), piece + 1);
    float v[STRIP_COLUMNS] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int row = 0; row < 2 * TILES; ++row) {
#pragma unroll
      for (int i = 0; i < STRIP_COLUMNS; ++i) sums[row][i] = fmaf(weights.of[column][row], v[i], sums[row][i]);
    }
  }
  bool has_high_four = threadIdx.x & 2;
  bool has_high_two = threadIdx.x & 1;
  // Two lanes swap halves: each ends with the sum over both lanes of the half that it keeps.
  auto trade = [](float low, float high, bool keeps_high, int partner) {
    return (keeps_high ? high : low) + __shfl_xor_sync(ALL_LANES, keeps_high ? low : high, partner);
  };
  Strip<TILES> strip;
#pragma unroll
  for (int row = 0; row < 2 * TILES; ++row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float low = trade(sums[row][i], sums[row][i + 4], has_high_four, 2);
      float high = trade(sums[row][i + 2], sums[row][i + 6], has_high_four, 2);
      strip.at(row, i) = trade(low, high, has_high_two, 1);
    }
  }
  return strip;
}

#else

template <int TILES, int ROWS>
__device__ __forceinline__ void multiply_keys(Scores<TILES>& scores, SharedMatrix<ROWS> queries, int first_row,
                                              Part keys, int part, int num_keys) {
  u32 lane = threadIdx.x % 32;
  u32 own_query = offset_in_panel(first_row + lane % 16, lane / 16);
  u32 own_key = offset_in_panel(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  int first_piece = part * KEY_PART_PIECES;
#pragma unroll
  for (int piece = 0; piece < KEY_PART_PIECES; piece += 2) {
    if (first_piece + piece >= PIECES) break;
    u32 q[TILES][4];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      load_matrices(q[tile], queries.at(16 * tile, first_piece + piece, own_query));
#pragma unroll
    for (int key = 0; key < num_keys; key += 16) {
      u32 k[4];
      load_matrices(k, keys.at(key, piece, own_key));
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        mma(scores.of[tile][key / 8], q[tile], k[0], k[1]);
        mma(scores.of[tile][key / 8 + 1], q[tile], k[2], k[3]);
      }
    }
  }
}

template <int TILES>
struct Weights {
  u32 of[TILES][SPLIT_KEYS / 16][4];  // in the layout of mma's left operand

  __device__ void set(int row, int column, float low, float high) {
    of[row / 2][column / 4][column % 4 + row % 2] = pack_halves(low, high);
  }
};

template <int TILES>
__device__ __forceinline__ Strip<TILES> multiply_values(const Weights<TILES>& weights, Part values, int piece,
                                                        int num_keys) {
  u32 lane = threadIdx.x % 32;
  u32 own_value = offset_in_panel(lane % 16, lane / 16);
  Strip<TILES> strip = {};
#pragma unroll
  for (int key = 0; key < num_keys; key += 16) {
#pragma unroll
    for (int i = 0; i < STRIP_PIECES; i += 2) {
      u32 v[4];
      load_matrices_transposed(v, values.at(key, piece + i, own_value));
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        mma(strip.of[tile][i], weights.of[tile][key / 16], v[0], v[1]);
        mma(strip.of[tile][i + 1], weights.of[tile][key / 16], v[2], v[3]);
      }
    }
  }
  return strip;
}

#endif
