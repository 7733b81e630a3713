// Paged causal attention for a packed batch. plan.py divides the work into tiles, and tiles.py explains the words.
//
// A step runs write_kv, attend_wide, attend_narrow and merge_splits. Each starts after the one before has ended,
// because a sequence may read K/V that another writes in the same step. A step of one token runs only attend_one_token.
//
// A CUDA graph fixes each grid's size, while the number of tiles changes with every step. So each block loops over
// work items, and an item is one tile for one slice.
//
// Defined by the launcher:
//   HEADS, KV_HEADS, HEAD_DIM
//   PADDED_DIM     the width of a stored query or key, which is a multiple of 16
//   LATENT_DIM     how many of a key's dimensions are the value too, or 0 if values are cached apart
//   HEAD_SLICES    the slices of a K/V head
//   SLICE_DIM      the columns of a slice, padding included
//   ROTARY_PAIRS   how many pairs of dimensions RoPE rotates
//   ROPE_AXES      whether RoPE's positions have three axes. If so, `frequencies` is followed by the axis of each
//   BIDIRECTIONAL  whether a token may see later keys, up to its `last_visible`
//   SPLIT_KEYS     the keys in a split
//   WIDE_ROWS      the most query rows in a wide tile
//   BLOCK_ROWS     how many of those fit a block's shared memory
//   WINDOW         the sliding window, or 0 for none
//   CAPPED, ALIBI  whether scores get a soft cap, and ALiBi
//   QK_NORM        QK_NORM_NONE, QK_NORM_HEAD (over each head) or QK_NORM_WHOLE (over all of Q, and all of K)
//   VALUE_NORM     whether each V head gets an RMS norm
//   SINKS          whether each query head has a sink
//   GROWTH_PERIOD  the positions after which the queries grow again, or 0 if they never do
//   READS_ONLY     whether `qkv` has only queries, and the K/V cache is another layer's
#include <attention/mainloop.cuh>
#include <attention/qkv.cuh>

constexpr int WARPS = THREADS / 32;

// Applies the norms and RoPE, and writes K and V to the cache. One block for each token.
// `queries` is [tokens, HEADS, PADDED_DIM]. The padding there and in the K/V cache is zero, and is never written.
extern "C" __global__ void __launch_bounds__(MAX_WRITE_THREADS)
    write_kv(const Step* step, const Scalar* __restrict__ qkv, const float* __restrict__ norm_weight, float norm_eps,
             const float* frequencies, float rope_scale, Scalar* __restrict__ queries, Scalar* __restrict__ kv_cache,
             const Scalar* __restrict__ latent, float query_growth) {
  __shared__ QkvTables tables;
  if (blockIdx.x >= step->num_tokens) return;
  TokenQkv token_qkv = {qkv + (i64)blockIdx.x * QKV_SIZE, norm_weight, tables, latent + blockIdx.x * HEAD_DIM};
  prefetch_array(token_qkv.heads, QKV_SIZE);
  Token token = step->tokens()[blockIdx.x];
  token_qkv.fill_tables(rope_position(step, blockIdx.x, token), frequencies, rope_scale, norm_eps);

  float growth = growth_at(token.position, query_growth);
  Scalar* token_queries = queries + (i64)blockIdx.x * HEADS * PADDED_DIM;
  for (u32 pack = threadIdx.x; pack < HEADS * HEAD_PACKS; pack += blockDim.x) {
    int head = pack / HEAD_PACKS;
    int d = pack % HEAD_PACKS * PACK;
    store(token_queries + (head * PADDED_DIM + column_of(d)), token_qkv.query(head, d, growth));
  }
  if (!READS_ONLY && token.slot >= 0) token_qkv.write_keys_and_values(0, KV_HEADS, kv_cache + token.slot * SLOT_SIZE);
}

// A query row's position. Only a sliding window needs it, so other layers skip the load.
__device__ inline int position_for_window(const Step* step, u32 row) {
  return WINDOW ? step->tokens()[row / GROUP].position : 0;
}

constexpr int TILE_BLOCKS = (WIDE_ROWS + BLOCK_ROWS - 1) / BLOCK_ROWS;  // how many blocks share a wide tile's rows

// A span with the rows that one of those blocks takes, which may be none.
__device__ inline Span block_rows(Span span, int block) {
  if (TILE_BLOCKS == 1) return span;
  span.first_row += block * BLOCK_ROWS;
  span.num_rows = min(span.num_rows - block * BLOCK_ROWS, BLOCK_ROWS);
  return span;
}

// Prefill, scoring, and prefixes that several decodes share. `carries` is [rows, SLICES].
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_wide(const Step* step, const Scalar* kv_cache, const int* slot_table, float scale, float cap,
                const float* slopes, const Scalar* queries, Partial* carries, Scalar* out, const float* sinks) {
  Layer layer = {step, kv_cache, slot_table, scale, cap, slopes, sinks};
  for (u32 work = blockIdx.x; work < step->num_wide_tiles * TILE_BLOCKS * SLICES; work += gridDim.x) {
    const WideTile& tile = step->wide_tiles()[work / SLICES / TILE_BLOCKS];
    Walker<WARPS, BLOCK_ROWS> walker(layer, work % SLICES, block_rows(tile.span, work / SLICES % TILE_BLOCKS));
    if (TILE_BLOCKS > 1 && walker.num_rows <= 0) continue;
    walker.fetch_queries(queries);
    // One loop handles the tile's own span (tail -1) and then its tails, so that the main loop is inlined only once.
    for (int tail = -1; tail < max(tile.num_tails, 0); ++tail) {
      const Span& span = tail < 0 ? tile.span : step->tails()[tile.first_tail + tail];
      // In a shared prefix the first row need not be the earliest. But no row comes before the prefix's last key,
      // so that key bounds them all. It also means that no span here is empty.
      int earliest = min(position_for_window(step, span.first_row), span.key_end - 1);
      walker.begin(span, earliest);
      walker.walk([](int split) {});
    }
    if (tile.num_tails == TO_CARRY) {
      walker.for_lane_rows([&](int lane_row, int row) {
        walker.totals.store_partial(lane_row, carries[row * SLICES + walker.slice]);
      });
    } else {
      walker.finish(out);
    }
  }
}

// Each merge's partials are laid out as [splits, rows, SLICES].
__device__ inline int partial_index(const Merge& merge, int split, int row, int slice) {
  return (merge.first_partial + (split - merge.first_split) * merge.num_rows + row - merge.first_row) * SLICES + slice;
}

// Writes the tile's result. If other tiles have the same rows, it writes a partial after each split instead.
template <typename NarrowWalker>
__device__ __forceinline__ void walk_narrow_tile(NarrowWalker& walker, const NarrowTile& tile, Partial* partials,
                                                 Scalar* out) {
  bool is_merged = tile.merge != NO_MERGE;
  // The merge is read again at each use, because holding it would cost registers.
  auto read_merge = [&] { return walker.layer.step->merges()[tile.merge]; };
  int first_split = is_merged ? read_merge().first_split : 0;
  walker.walk([&](int split) {
    if (!is_merged || split < first_split) return;
    Merge merge = read_merge();
    walker.for_lane_rows([&](int lane_row, int row) {
      walker.totals.store_partial(lane_row, partials[partial_index(merge, split, row, walker.slice)]);
    });
    walker.totals.clear();
  });
  if (!is_merged) walker.finish(out);
}

// Decode, and other sequences with few query rows. A block is one warp, so it never waits at a barrier.
extern "C" __global__ void __launch_bounds__(32)
    attend_narrow(const Step* step, const Scalar* kv_cache, const int* slot_table, float scale, float cap,
                  const float* slopes, const Scalar* queries, const Partial* carries, Partial* partials, Scalar* out,
                  const float* sinks) {
  Layer layer = {step, kv_cache, slot_table, scale, cap, slopes, sinks};
  for (u32 work = blockIdx.x; work < step->num_narrow_tiles * SLICES; work += gridDim.x) {
    NarrowTile tile = step->narrow_tiles()[work / SLICES];
    Walker<1, NARROW_ROWS> walker(layer, work % SLICES, tile.span);
    if (!walker.begin(tile.span, position_for_window(step, tile.span.first_row))) continue;
    walker.fetch_queries(queries);
    if (tile.from_carry) {
      walker.for_lane_rows([&](int lane_row, int row) {
        walker.totals.load_partial(lane_row, carries[row * SLICES + walker.slice]);
      });
    }
    walk_narrow_tile(walker, tile, partials, out);
  }
}

// Combines one merge's partials for one slice. Splits before the sliding window have written none, and are skipped.
__device__ inline void merge_rows(const Step* step, Merge merge, int slice, const Partial* partials, Scalar* out,
                                  const float* sinks) {
  int first_split = max(merge.first_split, first_key_seen(position_for_window(step, merge.first_row)) / SPLIT_KEYS);
  for (u32 four = threadIdx.x; four < merge.num_rows * (SLICE_DIM / 4); four += THREADS) {
    int row = merge.first_row + four / (SLICE_DIM / 4);
    const Partial* first = partials + partial_index(merge, first_split, row, slice);
    OutputRow out_row = OutputRow::of(out, sinks, row, slice);
    finish_partials(first, merge.split_end - first_split, merge.num_rows * SLICES, four % (SLICE_DIM / 4) * 4, out_row);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_splits(const Step* step, const Partial* partials, Scalar* out, const float* sinks) {
  for (u32 work = blockIdx.x; work < step->num_merges * SLICES; work += gridDim.x)
    merge_rows(step, step->merges()[work / SLICES], work % SLICES, partials, out, sinks);
}

// Whether this block is the last of `expected` blocks to get here. If so, it can read all that the others wrote before.
// The last arrival resets the counter to zero for the next launch.
__device__ inline bool arrives_last(u32* counter, int expected) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) is_last = count_arrival(counter, expected - 1) == expected - 1;
  __syncthreads();
  return is_last;
}

// All of a layer's attention in one launch, for a step of one token.
// No other sequence is there to read the new K/V, so the tile that needs them writes them itself. If the token's heads
// fill several tiles or slices, each writes the same bytes. `arrivals` is [merges, SLICES].
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_one_token(const Step* step, Scalar* kv_cache, const int* slot_table, float scale, float cap,
                     const float* slopes, const Scalar* qkv, const float* norm_weight, float norm_eps,
                     const float* frequencies, float rope_scale, Partial* partials, u32* arrivals, Scalar* out,
                     const float* sinks, const Scalar* latent, float query_growth) {
  __shared__ QkvTables tables;
  Layer layer = {step, kv_cache, slot_table, scale, cap, slopes, sinks};
  TokenQkv token_qkv = {qkv, norm_weight, tables, latent};
  // One layer's weights evict these from L2. Without a prefetch, each would be a separate wait for memory.
  prefetch_array(step->words(), 128);  // its header, token and first tiles; the buffer is far longer
  prefetch_array(frequencies, (1 + ROPE_AXES) * ROTARY_PAIRS);
  if (QK_NORM != QK_NORM_NONE || LATENT_DIM) prefetch_array(norm_weight, NORM_WEIGHT_SIZE);
  for (u32 work = blockIdx.x; work < step->num_narrow_tiles * SLICES; work += gridDim.x) {
    Token token = step->tokens()[0];
    NarrowTile tile = step->narrow_tiles()[work / SLICES];
    int slice = work % SLICES;
    int kv_head = slice / HEAD_SLICES;
    Walker<WARPS, NARROW_ROWS> walker(layer, slice, tile.span);
    if (walker.begin(tile.span, token.position)) {
      token_qkv.fill_tables(rope_position(step, 0, token), frequencies, rope_scale, norm_eps);
      float growth = growth_at(token.position, query_growth);
      for (u32 pack = threadIdx.x; pack < NARROW_ROWS * (PADDED_DIM / PACK); pack += THREADS) {
        int row = pack / (PADDED_DIM / PACK);
        int column = pack % (PADDED_DIM / PACK) * PACK;
        int d = dimension_in(column);
        Pack<float> query = {};
        if (row < tile.span.num_rows && d < HEAD_DIM)
          query = token_qkv.query(query_index(tile.span.first_row + row, kv_head), d, growth);
        store(walker.queries().at(row, column / PIECE_COLUMNS) + column % PIECE_COLUMNS, query);
      }
      if (!READS_ONLY && token.slot >= 0 && token.position < tile.span.key_end) {
        token_qkv.write_keys_and_values(kv_head, 1, kv_cache + token.slot * SLOT_SIZE);
        __syncthreads();
      }
      walk_narrow_tile(walker, tile, partials, out);
    }
    if (tile.merge == NO_MERGE) continue;
    Merge merge = step->merges()[tile.merge];
    if (arrives_last(arrivals + tile.merge * SLICES + slice, merge.num_tiles))
      merge_rows(step, merge, slice, partials, out, sinks);
  }
}
