// The gated delta net, in its recurrent form. A step takes three launches, or one if it has one token.
//
// Both ways call the same functions on the same lanes, and a state is stored as the registers held it. So the bits do
// not depend on where a sequence is cut, or on what shares its step.
//
// Between the launches, in float32:
//   keys    [tokens, KEY_HEADS, 2, PADDED_KEY_DIM]: each query, and then its key
//   values  [tokens, VALUE_HEADS, PADDED_VALUE_DIM]: the recurrence replaces each with what the query has read
//   gates   [tokens, VALUE_HEADS, GATE_SIZE]
#include <delta_net/heads.cuh>
#include <delta_net/matrix.cuh>

constexpr int UNIT_SIZE = 2 * PADDED_KEY_DIM;
constexpr int BLOCKS_PER_HEAD = PADDED_VALUE_DIM / BLOCK_COLUMNS;
constexpr int BLOCKS_PER_SEQUENCE = VALUE_HEADS * BLOCKS_PER_HEAD;
constexpr int TILE_TOKENS = 8;  // their steps take longer than the next tile's copy

__device__ inline int warp_in_grid() { return blockIdx.x * (THREADS / 32) + threadIdx.x / 32; }

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_convolve(const StatePlan* plan, const Scalar* qkv, const Scalar* decay, const float* conv,
                   const float* log_rate, const float* time_bias, float unit_eps, const float* states, float* keys,
                   float* values, float* gates) {
  constexpr int UNITS = 2 * KEY_HEADS;
  int token = warp_in_grid() / (UNITS + VALUE_HEADS);
  int part = warp_in_grid() % (UNITS + VALUE_HEADS);
  if (token >= plan->num_tokens) return;
  Inputs in = {qkv, states, conv, unit_eps};
  Origin origin = plan->origins()[token];
  if (part < UNITS) {
    write_unit(in, token, origin, part / 2, part % 2, keys + ((i64)token * UNITS + part) * PADDED_KEY_DIM);
    return;
  }
  int head = part - UNITS;
  i64 row = (i64)token * VALUE_HEADS + head;
  write_value(in, token, origin, head, values + row * PADDED_VALUE_DIM);
  write_gate(decay + (i64)token * 2 * VALUE_HEADS, log_rate, time_bias, head, gates + row * GATE_SIZE);
}

// What a block of the recurrence reads of some tokens.
struct alignas(16) Tile {
  float units[TILE_TOKENS][UNIT_SIZE];
  float values[TILE_TOKENS][BLOCK_COLUMNS];
  float gates[TILE_TOKENS][GATE_SIZE];
};

template <int WIDTH>
__device__ inline void copy_rows(float (*to)[WIDTH], const float* from, int stride, int first_token, int end_token) {
  constexpr int COPIES = WIDTH / 4;
  int num_rows = min(end_token - first_token, TILE_TOKENS);
  for (int copy = threadIdx.x; copy < num_rows * COPIES; copy += THREADS) {
    int row = copy / COPIES;
    int at = copy % COPIES * 4;
    copy_async(&to[row][at], from + (i64)(first_token + row) * stride + at);
  }
}

// A block takes BLOCK_COLUMNS columns of one head through all of a sequence's tokens.
extern "C" __global__ void __launch_bounds__(THREADS)
    delta_recur(const StatePlan* plan, const Scalar* qkv, const float* keys, const float* gates, float* values,
                float* states) {
  constexpr int VALUE_STRIDE = VALUE_HEADS * PADDED_VALUE_DIM;
  __shared__ Tile tiles[2];
  for (int task = blockIdx.x; task < plan->num_sequences * BLOCKS_PER_SEQUENCE; task += gridDim.x) {
    Sequence sequence = plan->sequences()[task / BLOCKS_PER_SEQUENCE];
    int part = task % BLOCKS_PER_SEQUENCE;
    int head = part / BLOCKS_PER_HEAD;
    float* block_values = values + part * BLOCK_COLUMNS;
    auto start_copy = [&](Tile& tile, int start) {
      int end = sequence.end_token;
      copy_rows(tile.units, keys + head / GROUP_SIZE * UNIT_SIZE, KEY_HEADS * UNIT_SIZE, start, end);
      copy_rows(tile.values, block_values, VALUE_STRIDE, start, end);
      copy_rows(tile.gates, gates + head * GATE_SIZE, VALUE_HEADS * GATE_SIZE, start, end);
      commit_copies();
    };
    start_copy(tiles[0], sequence.first_token);

    Columns columns = {head, part % BLOCKS_PER_HEAD * BLOCK_COLUMNS + first_own_column()};
    columns.read_from(states, sequence.source);
    for (int channel = part * THREADS + threadIdx.x; channel < QKV_SIZE; channel += BLOCKS_PER_SEQUENCE * THREADS)
      keep_history(plan, sequence, qkv, states, channel);

    int keep_index = sequence.first_keep;
    auto next_keep = [&] { return keep_index < sequence.end_keep ? plan->keeps()[keep_index++] : Keep{-1, NO_STATE}; };
    Keep keep = next_keep();
    for (int start = sequence.first_token, turn = 0; start < sequence.end_token; start += TILE_TOKENS, turn ^= 1) {
      await_copies<0>();
      __syncthreads();  // this tile has come, and no thread still reads the other
      start_copy(tiles[turn ^ 1], start + TILE_TOKENS);
      const Tile& tile = tiles[turn];
      int num_rows = min(sequence.end_token - start, TILE_TOKENS);
      for (int row = 0; row < num_rows; ++row) {
        float* read = block_values + (i64)(start + row) * VALUE_STRIDE + first_own_column();
        columns.step(tile.units[row], tile.gates[row], tile.values[row] + first_own_column(), read);
        for (; keep.token == start + row; keep = next_keep()) columns.write_to(states, keep.slot);
      }
    }
    __syncthreads();  // the next task overwrites the tiles
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_norm(const StatePlan* plan, const float* read, const float* state_norm, float norm_eps, Scalar* out) {
  i64 row = warp_in_grid();
  if (row >= plan->num_tokens * VALUE_HEADS) return;
  write_normed(read + row * PADDED_VALUE_DIM, state_norm, norm_eps, out + row * VALUE_DIM);
}

// A block takes one value head. `arrivals` has a zero for each key head, and is left so.
extern "C" __global__ void __launch_bounds__(ONE_TOKEN_THREADS)
    delta_one_token(const StatePlan* plan, const Scalar* qkv, const Scalar* decay, const float* conv,
                    const float* log_rate, const float* time_bias, float unit_eps, float* states, u32* arrivals,
                    const float* state_norm, float norm_eps, Scalar* out) {
  constexpr int PASS_COLUMNS = ONE_TOKEN_THREADS / KEY_LANES * OWN_COLUMNS;
  struct alignas(16) Head {
    float unit[UNIT_SIZE];
    float value[PADDED_VALUE_DIM];
    float read[PADDED_VALUE_DIM];
    float gate[GATE_SIZE];
    bool is_last;
  };
  __shared__ Head own;
  if (!plan->num_tokens) return;
  Sequence sequence = plan->sequences()[0];
  int head = blockIdx.x;
  int key_head = head / GROUP_SIZE;
  if (sequence.source != NO_STATE)
    prefetch_array(states + sequence.source * STATE_SIZE + head * MATRIX_SIZE, MATRIX_SIZE);

  Inputs in = {qkv, states, conv, unit_eps};
  Origin origin = {0, sequence.source};
  int warp = threadIdx.x / 32;
  if (warp < 2) write_unit(in, 0, origin, key_head, warp, own.unit + warp * PADDED_KEY_DIM);
  if (warp == 2) write_value(in, 0, origin, head, own.value);
  if (warp == 3) write_gate(decay, log_rate, time_bias, head, own.gate);
  __syncthreads();
  // The blocks of a group all read their key head's history, so only the last of them may replace it.
  if (threadIdx.x == 0)
    own.is_last = GROUP_SIZE == 1 || count_arrival(arrivals + key_head, GROUP_SIZE - 1) == GROUP_SIZE - 1;

  for (int first = first_own_column(); first < PADDED_VALUE_DIM; first += PASS_COLUMNS) {
    Columns columns = {head, first};
    columns.read_from(states, sequence.source);
    columns.step(own.unit, own.gate, own.value + first, own.read + first);
    for (int index = sequence.first_keep; index < sequence.end_keep; ++index)
      columns.write_to(states, plan->keeps()[index].slot);
  }
  __syncthreads();

  if (warp == ONE_TOKEN_THREADS / 32 - 1) write_normed(own.read, state_norm, norm_eps, out + head * VALUE_DIM);
  int num_channels = VALUE_DIM + (own.is_last ? 2 * KEY_DIM : 0);
  for (int index = threadIdx.x; index < num_channels; index += ONE_TOKEN_THREADS) {
    int unit_index = index - VALUE_DIM;
    int channel = VALUES_AT + head * VALUE_DIM + index;
    if (unit_index >= 0) channel = unit_index / KEY_DIM * KEYS_AT + key_head * KEY_DIM + unit_index % KEY_DIM;
    keep_history(plan, sequence, qkv, states, channel);
  }
}
