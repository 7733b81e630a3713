// The online softmax that every attention kernel shares.
//
// Keys are cut into splits of SPLIT_KEYS, at absolute positions. Each split is reduced on its own, and then folded into
// a running total, in order. That holds whether one block handles all the splits or each split has its own block.
// A split that a row cannot see leaves its total unchanged. So a token's bits do not depend on its batch, on how its
// prompt was chunked, or on which kernel ran.
//
// A peak is the maximum score that is subtracted before taking exponentials. Scores and peaks are in base 2.
#pragma once

#include <attention/gemm.cuh>
#include <pack.cuh>

constexpr float NO_PEAK = -1e30f;  // finite, so that it can be subtracted from itself

// A total adopts a split's peak only when that is higher by more than this. So totals seldom need rescaling.
constexpr float PEAK_LAG = 16.0f;

// How a split is added to the total: new total = total * total_share + split * split_share.
struct Fold {
  bool rescales;
  float peak, total_share, split_share;

  __device__ static Fold of(float total_peak, float split_peak) {
    float lead = split_peak - total_peak;
    bool rescales = lead > PEAK_LAG;
    float share = fast_exp2(rescales ? -lead : lead);
    return rescales ? Fold{true, split_peak, share, 1.0f} : Fold{false, total_peak, 1.0f, share};
  }

  __device__ float rescale(float total) const { return total * total_share; }
  __device__ float add(float rescaled, float split) const { return fmaf(split, split_share, rescaled); }
  __device__ float operator()(float total, float split) const { return add(rescale(total), split); }
};

// One query row's unfinished total for one slice, in global memory.
struct alignas(16) Partial {
  float values[SLICE_DIM];
  float peak;
  float sum;
};
static_assert(sizeof(Partial) == 4 * (SLICE_DIM + PARTIAL_EXTRA_FLOATS), "cuda.py allocates them by this size");

// Where one slice of a query row's result goes.
struct OutputRow {
  Scalar* values;    // the whole head's
  int first_column;  // the slice's
  float sink;        // in base 2

  __device__ static OutputRow of(Scalar* out, const float* sinks, u32 row, int slice) {
    int kv_head = slice / HEAD_SLICES;
    float sink = SINKS ? sinks[kv_head * GROUP + row % GROUP] * LOG2_E : 0.0f;
    return {out + (i64)query_index(row, kv_head) * VALUE_DIM, slice % HEAD_SLICES * SLICE_DIM, sink};
  }

  // A sink joins only here, after the last split. If its weight overflows, the result is zero, as it should be.
  __device__ float denominator(float peak, float sum) const { return SINKS ? sum + fast_exp2(sink - peak) : sum; }

  // Divides two columns of the slice's total, and writes them. `slice_column` is even.
  __device__ void store(int slice_column, float low, float high, float denominator) const {
    int column = first_column + slice_column;
    float inverse = __fdividef(1.0f, denominator);
    if (VALUE_DIM % 2 == 0) {
      if (VALUE_DIM == HEAD_SLICES * SLICE_DIM || column < VALUE_DIM)
        store_pair(values + column, low * inverse, high * inverse);
      return;
    }
    if (column < VALUE_DIM) values[column] = to_scalar(low * inverse);
    if (column + 1 < VALUE_DIM) values[column + 1] = to_scalar(high * inverse);
  }
};

// The running totals of a warp's rows. Here `row` and `column` are in a lane's own numbering.
template <int TILES>
struct Totals {
  static constexpr int ROWS = 2 * TILES;
  float peaks[ROWS], sums[ROWS];
  Fragments<TILES, SLICE_DIM> values;

  __device__ __forceinline__ void clear() {
    values = {};
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      peaks[row] = NO_PEAK;
      sums[row] = 0.0f;
    }
  }

  // The first half of folding in a split: computes its softmax weights, and updates the peaks and sums.
  // `scale` converts a score to base 2.
  __device__ __forceinline__ void softmax_split(Scores<TILES>& scores, float scale, int num_keys,
                                                Weights<TILES>& weights, Fold (&folds)[ROWS]) {
    float split_peaks[ROWS];
    bool rescales = false;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float top = scores.at(row, 0);
#pragma unroll
      for (int column = 1; column < num_keys / 4; ++column) top = fmaxf(top, scores.at(row, column));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      split_peaks[row] = fmaxf(top * scale, NO_PEAK);
      folds[row] = Fold::of(peaks[row], split_peaks[row]);
      peaks[row] = folds[row].peak;
      sums[row] = folds[row].rescale(sums[row]);
      rescales |= folds[row].rescales;
    }
    if (__any_sync(ALL_LANES, rescales)) {  // otherwise every share is exactly 1
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
#pragma unroll
        for (int column = 0; column < SLICE_DIM / 4; ++column)
          values.at(row, column) = folds[row].rescale(values.at(row, column));
      }
    }
    float split_sums[ROWS] = {};
#pragma unroll
    for (int column = 0; column < num_keys / 4; column += 2) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        float low = fast_exp2(fmaf(scores.at(row, column), scale, -split_peaks[row]));
        float high = fast_exp2(fmaf(scores.at(row, column + 1), scale, -split_peaks[row]));
        split_sums[row] += low + high;
        weights.set(row, column, low, high);
      }
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) sums[row] = folds[row].add(sums[row], warp_reduce(split_sums[row], Sum(), 4));
  }

  // The second half: adds one part of the split's values, times the weights.
  __device__ __forceinline__ void add_values(const Weights<TILES>& weights, const Fold (&folds)[ROWS],
                                             Part split_values, int part, int num_keys) {
#pragma unroll
    for (int piece = 0; piece < PART_PIECES; piece += STRIP_PIECES) {
      int first_column = (part * PART_PIECES + piece) * PIECE_COLUMNS / 4;
      if (first_column >= SLICE_DIM / 4) break;
      Strip<TILES> strip = multiply_values(weights, split_values, piece, num_keys);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
#pragma unroll
        for (int column = 0; column < STRIP_COLUMNS / 4; ++column) {
          float& value = values.at(row, first_column + column);
          value = folds[row].add(value, strip.at(row, column));
        }
      }
    }
  }

  __device__ __forceinline__ void load_partial(int row, const Partial& partial) {
    peaks[row] = partial.peak;
    sums[row] = partial.sum;
#pragma unroll
    for (int column = 0; column < SLICE_DIM / 4; column += 2) {
      float2 pair = *(const float2*)&partial.values[column_in_warp(column)];
      values.at(row, column) = pair.x;
      values.at(row, column + 1) = pair.y;
    }
  }

  __device__ __forceinline__ void store_partial(int row, Partial& partial) {
    if (column_in_warp(0) == 0) *(float2*)&partial.peak = {peaks[row], sums[row]};
#pragma unroll
    for (int column = 0; column < SLICE_DIM / 4; column += 2)
      *(float2*)&partial.values[column_in_warp(column)] = {values.at(row, column), values.at(row, column + 1)};
  }

  __device__ __forceinline__ void finish(int row, OutputRow out) {
    float denominator = out.denominator(peaks[row], sums[row]);
#pragma unroll
    for (int column = 0; column < SLICE_DIM / 4; column += 2)
      out.store(column_in_warp(column), values.at(row, column), values.at(row, column + 1), denominator);
  }
};

// Folds four columns of a row's partials, which lie `stride` apart, and writes their result.
// The loads bypass the L1 cache, because other blocks of the same launch may have written the partials.
__device__ inline void finish_partials(const Partial* partials, int count, int stride, int column, OutputRow out) {
  constexpr int BATCH = 12;  // loads in flight at once
  float peak = NO_PEAK;
  float sum = 0.0f;
  float4 total = {};
  for (int first = 0; first < count; first += BATCH) {
    float2 peaks_and_sums[BATCH];
    float4 values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Partial& partial = partials[(i64)min(first + i, count - 1) * stride];
      peaks_and_sums[i] = __ldcg((const float2*)&partial.peak);
      values[i] = __ldcg((const float4*)&partial.values[column]);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i >= count) continue;
      Fold fold = Fold::of(peak, peaks_and_sums[i].x);
      peak = fold.peak;
      sum = fold(sum, peaks_and_sums[i].y);
      total = {fold(total.x, values[i].x), fold(total.y, values[i].y), fold(total.z, values[i].z),
               fold(total.w, values[i].w)};
    }
  }
  float denominator = out.denominator(peak, sum);
  out.store(column, total.x, total.y, denominator);
  out.store(column + 2, total.z, total.w, denominator);
}
