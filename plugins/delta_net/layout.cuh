// Where the delta net's values lie: in a row of `qkv`, in a state, and in a step's plan.
//
// Defined by the launcher: KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, CONV_SIZE, and the two sizes padded to whole
// warps and blocks, PADDED_KEY_DIM and PADDED_VALUE_DIM.
#pragma once

#include <common.cuh>

constexpr int GROUP_SIZE = VALUE_HEADS / KEY_HEADS;
constexpr int KEYS_AT = KEY_HEADS * KEY_DIM;
constexpr int VALUES_AT = 2 * KEYS_AT;
constexpr int QKV_SIZE = VALUES_AT + VALUE_HEADS * VALUE_DIM;

// A state is its matrices [VALUE_HEADS, VALUE_DIM, KEY_DIM], and then the convolution's inputs [HISTORY, QKV_SIZE],
// oldest first.
constexpr int HISTORY = CONV_SIZE - 1;
constexpr int MATRIX_SIZE = VALUE_DIM * KEY_DIM;
constexpr int HISTORY_AT = VALUE_HEADS * MATRIX_SIZE;
constexpr i64 STATE_SIZE = HISTORY_AT + HISTORY * QKV_SIZE;

// As `pack_states` in cuda.py packs it. A sequence's keeps are in the order of their tokens.
struct StatePlan : PlanHeader {
  __device__ const Origin* origins() const { return (const Origin*)(this + 1); }
  __device__ const Sequence* sequences() const { return (const Sequence*)(origins() + num_tokens); }
  __device__ const Keep* keeps() const { return (const Keep*)(sequences() + num_sequences); }
};
