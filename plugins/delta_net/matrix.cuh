// A head's matrix in registers, and the one step of the recurrence that every token takes.
//
// Each value dimension is a column, and no column depends on another. KEY_LANES adjacent lanes share OWN_COLUMNS
// columns, and take turns at PACK key dimensions.
#pragma once

#include <delta_net/layout.cuh>
#include <pack.cuh>

constexpr int OWN_PACKS = PADDED_KEY_DIM / (KEY_LANES * PACK);

__device__ inline int own_key_index(int pack) { return (pack * KEY_LANES + threadIdx.x % KEY_LANES) * PACK; }

// Counts from the block's first column.
__device__ inline int first_own_column() { return threadIdx.x / KEY_LANES * OWN_COLUMNS; }

struct Columns {
  int head;
  int first;
  Pack<float> cells[OWN_COLUMNS][OWN_PACKS];

  __device__ bool holds(int column, int pack) const {
    bool is_column = VALUE_DIM == PADDED_VALUE_DIM || first + column < VALUE_DIM;
    return is_column && (KEY_DIM == PADDED_KEY_DIM || own_key_index(pack) < KEY_DIM);
  }

  __device__ i64 start(int slot) const { return slot * STATE_SIZE + head * MATRIX_SIZE + first * KEY_DIM; }

  __device__ void read_from(const float* states, int slot) {
#pragma unroll
    for (int column = 0; column < OWN_COLUMNS; ++column) {
#pragma unroll
      for (int pack = 0; pack < OWN_PACKS; ++pack) {
        cells[column][pack] = {};
        if (slot != NO_STATE && holds(column, pack))
          cells[column][pack] = load(states + start(slot) + column * KEY_DIM + own_key_index(pack));
      }
    }
  }

  __device__ void write_to(float* states, int slot) const {
#pragma unroll
    for (int column = 0; column < OWN_COLUMNS; ++column) {
#pragma unroll
      for (int pack = 0; pack < OWN_PACKS; ++pack) {
        if (holds(column, pack))
          store(states + start(slot) + column * KEY_DIM + own_key_index(pack), cells[column][pack]);
      }
    }
  }

  // The product of each column with a query or a key. Every lane of the warp calls this.
  __device__ void multiply(const float* vector, float (&products)[OWN_COLUMNS]) const {
    float sums[OWN_COLUMNS][PACK] = {};
#pragma unroll
    for (int pack = 0; pack < OWN_PACKS; ++pack) {
      Pack<float> factors = load(vector + own_key_index(pack));
#pragma unroll
      for (int column = 0; column < OWN_COLUMNS; ++column) {
#pragma unroll
        for (int i = 0; i < PACK; ++i)
          sums[column][i] = fmaf(factors.at[i], cells[column][pack].at[i], sums[column][i]);
      }
    }
#pragma unroll
    for (int column = 0; column < OWN_COLUMNS; ++column) {
      float sum = sums[column][0];
#pragma unroll
      for (int i = 1; i < PACK; ++i) sum += sums[column][i];
      products[column] = warp_reduce(sum, Sum(), KEY_LANES);
    }
  }

  // `unit` is the query and then the key. `values` and `read` start at this thread's first column.
  __device__ void step(const float* unit, const float* gate, const float* values, float* read) {
    const float* key = unit + PADDED_KEY_DIM;
    float decay = gate[0];
    float rate = gate[1];
    float changes[OWN_COLUMNS];
    multiply(key, changes);
#pragma unroll
    for (int column = 0; column < OWN_COLUMNS; ++column)
      changes[column] = rate * fmaf(-decay, changes[column], values[column]);
#pragma unroll
    for (int pack = 0; pack < OWN_PACKS; ++pack) {
      Pack<float> factors = load(key + own_key_index(pack));
#pragma unroll
      for (int column = 0; column < OWN_COLUMNS; ++column) {
        float(&own)[PACK] = cells[column][pack].at;
#pragma unroll
        for (int i = 0; i < PACK; ++i) own[i] = fmaf(factors.at[i], changes[column], decay * own[i]);
      }
    }
    float products[OWN_COLUMNS];
    multiply(unit, products);
    if (threadIdx.x % KEY_LANES == 0) {
#pragma unroll
      for (int column = 0; column < OWN_COLUMNS; ++column) read[column] = products[column];
    }
  }
};
