// Attention's main loop: a block walks through the keys and values, for one tile of query rows and one slice.
//
// Shared memory holds two buffers for parts of K and V, and then the queries. The block computes on one buffer while
// the other is being filled. A split has an even number of parts, so a walk always ends on the second buffer, after a
// barrier. So the next walk may fill the first buffer, and the next tile may load its queries, without waiting.
#pragma once

#include <attention/softmax.cuh>
#include <step.cuh>

// What a layer's attention reads.
struct Layer {
  const Step* step;
  const Scalar* kv_cache;
  const int* slot_table;
  float scale, cap;
  const float* slopes;
  const float* sinks;
};

// The K/V cache slot of the key at position `key` of a span's sequence. `Batch` in batch.py explains the slot table.
__device__ inline int slot_of(const Span& span, const int* slot_table, int key) {
  return slot_table[(key < span.fork ? span.prefix_at : span.own_at) + key];
}

// The start of the first split that a query at `position` or later can see.
__device__ inline int first_key_seen(int position) {
  return WINDOW ? max(position - WINDOW + 1, 0) / SPLIT_KEYS * SPLIT_KEYS : 0;
}

// Rounds a finite value to the nearest bfloat16.
__device__ inline float to_bfloat16(float finite) {
  u32 bits = __float_as_uint(finite);
  return __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u);
}

// The block's WARPS share the tile's ROWS: each warp takes TILES of mma's 16-row tiles.
// A warp that gets no rows only helps to copy.
template <int WARPS, int ROWS>
struct Walker {
  static constexpr int TILES = ROWS > 16 * WARPS ? ROWS / (16 * WARPS) : 1;
  static constexpr int LANE_ROWS = 2 * TILES;
  static constexpr bool IS_WIDE = ROWS > NARROW_ROWS;
  // A span's last split is often nearly empty. If it has at most this many keys, only those are loaded and computed.
  // That needs a second copy of the code, which pays off only for wide tiles on tensor cores.
  static constexpr int SHORT_KEYS = IS_WIDE && SCALAR != FLOAT32 ? 32 : 0;
  using Slots = RowCopier<WARPS, SPLIT_KEYS>;

  const Layer& layer;
  int slice;
  int first_row, num_rows;  // the tile's
  Totals<TILES> totals;

  Span span;
  int first_key;     // of the current split
  Slots slots;       // of the current split
  Slots next_slots;  // of the split after it
  int last_key;      // lane i holds the last key that the warp's row i may see, or -1 if the row is not the span's
  int keys_ahead;    // and how far that key is past the row's own

  __device__ __forceinline__ Walker(const Layer& layer, int slice, const Span& tile)
      : layer(layer), slice(slice), first_row(tile.first_row), num_rows(tile.num_rows) {
    totals.clear();
  }

  __device__ int kv_head() const { return slice / HEAD_SLICES; }
  __device__ static Part buffer(int index) { return {dynamic_shared() + index % 2 * PART_BYTES}; }
  __device__ static SharedMatrix<ROWS> queries() { return {dynamic_shared() + 2 * PART_BYTES}; }
  __device__ static int warp_row() { return WARPS == 1 ? 0 : threadIdx.x / 32 * 16 * TILES; }

  __device__ static void barrier() {
    if (WARPS == 1)
      __syncwarp();
    else
      sync_branches();
  }

  // Rows past the tile's end repeat its last one, and are never written.
  __device__ int step_row(int tile_row) const { return first_row + min(tile_row, num_rows - 1); }

  // Calls visit(lane_row, row) for each of this lane's rows that the tile has.
  template <typename Visit>
  __device__ __forceinline__ void for_lane_rows(Visit visit) const {
#pragma unroll
    for (int lane_row = 0; lane_row < LANE_ROWS; ++lane_row) {
      int tile_row = warp_row() + row_in_warp(lane_row);
      if (tile_row < num_rows) visit(lane_row, first_row + tile_row);
    }
  }

  // Starts to load the tile's queries. They arrive together with the first part of the next walk.
  __device__ __forceinline__ void fetch_queries(const Scalar* all_queries) const {
    RowCopier<WARPS, ROWS> copier;
    copier.locate([&](int tile_row) { return query_index(step_row(tile_row), kv_head()); });
    copier.copy(queries(), all_queries, PADDED_DIM, 0, ROWS, 0, PIECES);
  }

  // Prepares to walk a span, none of whose rows is before `position`. Returns whether they can see any of its keys.
  __device__ __forceinline__ bool begin(const Span& next_span, int position) {
    span = next_span;
    first_key = max(span.key_begin, first_key_seen(position));
    locate(slots, first_key);
    int row = step_row(warp_row() + threadIdx.x % (16 * TILES));
    bool takes_part = warp_row() < num_rows && row >= span.first_row && row < span.first_row + span.num_rows;
    last_key = takes_part ? layer.step->tokens()[(u32)row / GROUP].position : -1;
    if (BIDIRECTIONAL) {
      int own_key = last_key;
      if (takes_part) last_key = layer.step->extras()[(u32)row / GROUP].last_visible;
      keys_ahead = last_key - own_key;
    }
    return first_key < span.key_end;
  }

  // Folds the span's splits into the totals, and calls after_split(index) after each.
  template <typename AfterSplit>
  __device__ __forceinline__ void walk(AfterSplit after_split) {
    fetch(0, slots, first_key);
    commit_copies();
    for (; span.key_end - first_key > SHORT_KEYS; first_key += SPLIT_KEYS) {
      locate(next_slots, first_key + SPLIT_KEYS);
      fold_split(SPLIT_KEYS);
      after_split((u32)first_key / SPLIT_KEYS);
      slots = next_slots;
    }
    if (SHORT_KEYS && first_key < span.key_end) {
      fold_split(SHORT_KEYS);
      after_split((u32)first_key / SPLIT_KEYS);
    }
  }

  __device__ __forceinline__ void finish(Scalar* out) {
    for_lane_rows(
        [&](int lane_row, int row) { totals.finish(lane_row, OutputRow::of(out, layer.sinks, row, slice)); });
  }

 private:
  // Looks up the slots of the split that starts at `split_key`. Keys past the span's end repeat its last key.
  // Those before a sliding window may be another sequence's. Both are harmless: they are masked, and no value in the
  // K/V cache is infinite or a NaN.
  __device__ __forceinline__ void locate(Slots& found, int split_key) const {
    found.locate([&](int key) { return slot_of(span, layer.slot_table, min(split_key + key, span.key_end - 1)); });
  }

  // Starts to load part `index` of a split. The parts of its keys come first, and then those of its values.
  __device__ __forceinline__ void fetch(int index, const Slots& from_slots, int split_key) const {
    bool is_key = index < KEY_PARTS;
    const Scalar* from = layer.kv_cache + (is_key ? kv_head() * PADDED_DIM : slice * SLICE_DIM) + !is_key * VALUES_AT;
    int first_piece = is_key ? index * KEY_PART_PIECES : (index - KEY_PARTS) * PART_PIECES;
    int num_pieces = is_key ? min(KEY_PART_PIECES, PIECES - first_piece) : min(PART_PIECES, SLICE_PIECES - first_piece);
    from_slots.copy(buffer(index), from, SLOT_SIZE, 0, SHORT_KEYS, first_piece, num_pieces);
    if (!SHORT_KEYS || span.key_end - split_key > SHORT_KEYS)
      from_slots.copy(buffer(index), from, SLOT_SIZE, SHORT_KEYS, SPLIT_KEYS, first_piece, num_pieces);
  }

  // Waits for a part, and starts to load the next one into the other buffer.
  // A full split of a wide tile is compute-bound, so it waits first, which saves a barrier.
  // Any other split is memory-bound, so it starts the next load first.
  __device__ __forceinline__ Part await_part(int index, int num_keys) const {
    bool fetches_first = !IS_WIDE || num_keys < SPLIT_KEYS;
    if (!fetches_first) await_copies<0>();
    barrier();
    if (index + 1 < PARTS)
      fetch(index + 1, slots, first_key);
    else if (num_keys == SPLIT_KEYS && first_key + SPLIT_KEYS < span.key_end)
      fetch(0, next_slots, first_key + SPLIT_KEYS);
    commit_copies();
    if (fetches_first) {
      await_copies<1>();
      barrier();
    }
    return buffer(index);
  }

  // ALiBi's factors and their product are rounded to bfloat16, as Falcon's own code rounds them.
  __device__ __forceinline__ void bias_and_cap(Scores<TILES>& scores, int num_keys) const {
#pragma unroll
    for (int lane_row = 0; lane_row < LANE_ROWS; ++lane_row) {
      u32 row = step_row(warp_row() + row_in_warp(lane_row));
      float slope = ALIBI ? to_bfloat16(layer.slopes[kv_head() * GROUP + row % GROUP]) : 0.0f;
#pragma unroll
      for (int column = 0; column < num_keys / 4; ++column) {
        float& score = scores.at(lane_row, column);
        if (ALIBI) score += to_bfloat16(slope * to_bfloat16((float)(first_key + column_in_warp(column))));
        if (CAPPED) score = tanhf(score * (layer.scale / layer.cap));
      }
    }
  }

  // Lane i gets how many keys the window of the warp's row i holds, up to its `last_key`.
  // A window starts WINDOW - 1 keys before the row's own, and hides none of the later keys that the row may see.
  __device__ int window_keys() const { return BIDIRECTIONAL ? WINDOW + keys_ahead : WINDOW; }

  // Applies the causal mask and the sliding window.
  __device__ __forceinline__ void mask(Scores<TILES>& scores, int num_keys) const {
#pragma unroll
    for (int lane_row = 0; lane_row < LANE_ROWS; ++lane_row) {
      int reach = __shfl_sync(ALL_LANES, last_key, row_in_warp(lane_row)) - first_key - column_in_warp(0);
      int window = BIDIRECTIONAL && WINDOW ? __shfl_sync(ALL_LANES, window_keys(), row_in_warp(lane_row)) : WINDOW;
#pragma unroll
      for (int column = 0; column < num_keys / 4; ++column) {
        int offset = column / 2 * 8 + column % 2;
        if (offset > reach || (WINDOW && offset <= reach - window)) scores.at(lane_row, column) = MINUS_INFINITY;
      }
    }
  }

  __device__ __forceinline__ void fold_split(int num_keys) {
    int reach = last_key - first_key;
    bool sees_some = reach >= 0 && (!WINDOW || reach - window_keys() < num_keys - 1);
    bool misses_some = reach < num_keys - 1 || (WINDOW && reach >= window_keys());
    if (WARPS > 1 &&
        !__any_sync(ALL_LANES, sees_some)) {  // this warp's totals would not change, so it only helps to copy
#pragma unroll
      for (int index = 0; index < PARTS; ++index) await_part(index, num_keys);
      return;
    }

    Scores<TILES> scores = {};
#pragma unroll
    for (int part = 0; part < KEY_PARTS; ++part) {
      Part keys = await_part(part, num_keys);
      multiply_keys(scores, queries(), warp_row(), keys, part, num_keys);
    }
    if (ALIBI || CAPPED) bias_and_cap(scores, num_keys);
    if (__any_sync(ALL_LANES, misses_some)) mask(scores, num_keys);

    // Waiting here lets the exponentials overlap the GEMM that follows them.
    Part values = await_part(KEY_PARTS, num_keys);
    Weights<TILES> weights;
    Fold folds[LANE_ROWS];
    totals.softmax_split(scores, (CAPPED ? layer.cap : layer.scale) * LOG2_E, num_keys, weights, folds);
#pragma unroll
    for (int part = 0; part < VALUE_PARTS; ++part) {
      if (part > 0) values = await_part(KEY_PARTS + part, num_keys);
      totals.add_values(weights, folds, values, part, num_keys);
    }
  }
};
