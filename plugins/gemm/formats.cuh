// Reads and dequantises packed weights. formats.py describes their layouts.
//
// In half precision, each weight becomes the Scalar nearest to its value, as it is in the dequantised model.
//
// Defined by the launcher: FORMAT (UNPACKED, INT4, FP8 or MXFP4), and GROUP_SIZE (how many weights share a scale).
#pragma once

#include <gemm/tiles.cuh>

#if FORMAT != UNPACKED
// E4M3 and E2M1 are each a sign, an exponent and a mantissa, and their subnormals work as those of wider floats do.
// So their bits, moved to the same places in a wider float, are their value divided by 2^(the difference in bias).
constexpr int MANTISSA_BITS = FORMAT == FP8 ? 3 : 1;
constexpr int MAGNITUDE_BITS = FORMAT == FP8 ? 7 : 3;
constexpr int EXPONENT_BIAS = FORMAT == FP8 ? 7 : 1;

// 2^(exponent - 127), for an exponent of at most 254.
__device__ inline float power_of_two(u32 exponent) { return __uint_as_float(max(exponent << 23, 1u << 22)); }

#if SCALAR == FLOAT32
__device__ inline u32 nibble_at(const void* row, u32 index) {
  return ((const unsigned char*)row)[index / 2] >> index % 2 * 4 & 15;
}

__device__ inline float small_float(u32 bits) {
  u32 magnitude = bits & (1 << MAGNITUDE_BITS) - 1;
  u32 moved = bits >> MAGNITUDE_BITS << 31 | magnitude << 23 - MANTISSA_BITS;
  return __uint_as_float(moved) * power_of_two(254 - EXPONENT_BIAS);
}

__device__ inline float weight_at(const Gemm& gemm, i64 row, u32 input) {
  u32 groups = ((u32)gemm.inputs + GROUP_SIZE - 1) / GROUP_SIZE;
  i64 group = row * groups + input / GROUP_SIZE;
#if FORMAT == FP8
  return small_float(((const unsigned char*)gemm.weights)[row * gemm.inputs + input]) *
         ((const float*)gemm.scales)[group];
#else
  int level = nibble_at((const char*)gemm.weights + row * (gemm.inputs / 2), input);
#if FORMAT == MXFP4
  return small_float(level) * power_of_two(((const unsigned char*)gemm.scales)[group]);
#else
  int zero = nibble_at(gemm.zeros + row * ((groups + 1) / 2), input / GROUP_SIZE);
  return (level - zero) * ((const float*)gemm.scales)[group];
#endif
#endif
}

#else
// A span is 32 consecutive weights of one output, which share a scale. A piece is eight of them.
#define ROW_SPANS (INPUTS / 32)
#define GROUP_SPANS (GROUP_SIZE / 32)
#define ROW_GROUPS ((INPUTS + GROUP_SIZE - 1) / GROUP_SIZE)

// A u32 holds two half-precision values.
#define TWICE 0x10001u
#define SIGNS (0x8000u * TWICE)
constexpr int HALF_MANTISSA_BITS = SCALAR == FLOAT16 ? 10 : 7;
constexpr int HALF_BIAS = SCALAR == FLOAT16 ? 15 : 127;

__device__ constexpr u32 power_of_two_twice(int power) { return (HALF_BIAS + power << HALF_MANTISSA_BITS) * TWICE; }

struct alignas(16) Words {
  u32 at[4];
};

// A span as it is stored.
struct Span {
  Words values[FORMAT == FP8 ? 2 : 1];
  u32 scale;
  u32 zero_byte;  // of INT4

  // `row_start` is counted in spans.
  __device__ void read(const Gemm& gemm, u32 row_start, u32 span_in_row) {
    u32 span = row_start + span_in_row;
    u32 row = row_start / ROW_SPANS;
    u32 group = INPUTS % GROUP_SIZE ? row * ROW_GROUPS + span_in_row / GROUP_SPANS : span / GROUP_SPANS;
#if FORMAT == FP8
    values[0] = ((const Words*)gemm.weights)[2 * (u64)span];
    values[1] = ((const Words*)gemm.weights)[2 * (u64)span + 1];
    scale = ((const u32*)gemm.scales)[group];
#elif FORMAT == MXFP4
    values[0] = ((const Words*)gemm.weights)[span];
    scale = ((const unsigned char*)gemm.scales)[group];
#else
    values[0] = ((const Words*)gemm.weights)[span];
    scale = ((const Scalar*)gemm.scales)[group];
    zero_byte = gemm.zeros[(group + ROW_GROUPS % 2 * row) / 2];  // a row of zero points is padded to whole bytes
#endif
  }

  // A piece's weights as four pairs, each in the low bits of a half. The high byte of each half is `high`'s second.
  __device__ Words spread(int piece, u32 high) const {
#if FORMAT == FP8
    u32 bytes[2] = {values[piece / 2].at[piece % 2 * 2], values[piece / 2].at[piece % 2 * 2 + 1]};
#else
    u32 even = values[0].at[piece] & 0x0f0f0f0fu;
    u32 odd = values[0].at[piece] >> 4 & 0x0f0f0f0fu;
    u32 bytes[2] = {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362)};  // a weight to a byte, in order
#endif
    Words pairs;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) pairs.at[pair] = __byte_perm(bytes[pair / 2], high, pair % 2 ? 0x5352 : 0x5150);
    return pairs;
  }
};

// Moves the bits of two small floats, one in each half, to their places in half precision.
// The sign lands short of its place. Adding ones from there up carries it the rest of the way.
__device__ inline u32 move_to_halves(u32 pair) {
  constexpr int SHIFT = HALF_MANTISSA_BITS - MANTISSA_BITS;
  constexpr u32 SIGN = 1 << MAGNITUDE_BITS + SHIFT;
  return (pair << SHIFT) + (0x8000u - SIGN) * TWICE & (SIGNS | (SIGN - 1) * TWICE);
}

// Turns a span's pieces into pairs of halves. Adding -0 changes nothing, so an fma with SIGNS is a multiplication.
struct Dequantiser {
  u32 scale;
  u32 correction;

#if FORMAT == INT4
  // The power of two whose last place is 1. Putting a nibble in its low bits adds that nibble to it.
  static constexpr u32 HIGH_BYTES = power_of_two_twice(HALF_MANTISSA_BITS);

  __device__ void prepare(const Span& span, u32 first_input) {
    u32 zero = span.zero_byte >> first_input / GROUP_SIZE % 2 * 4 & 15;
    correction = zero * TWICE | HIGH_BYTES | SIGNS;
    scale = span.scale * TWICE;
  }

  // The subtraction is exact, so each weight is rounded only once.
  __device__ u32 convert(u32 pair) const {
    return fma_halves(fma_halves(pair, power_of_two_twice(0), correction), scale, SIGNS);
  }
#elif FORMAT == FP8
  static constexpr u32 HIGH_BYTES = 0;

  // Rounding the fp32 scale to a half would move all its weights the same way. So it becomes the sum of two halves.
  __device__ void prepare(const Span& span, u32) {
    float exact = __uint_as_float(span.scale) * power_of_two(127 + HALF_BIAS - EXPONENT_BIAS);
    scale = pack_halves(exact, exact);
    float rest = exact - to_float((Scalar)scale);
    correction = pack_halves(rest, rest);
  }

  __device__ u32 convert(u32 pair) const {
    u32 moved = move_to_halves(pair);
    return fma_halves(moved, scale, fma_halves(moved, correction, SIGNS));
  }
#else
  static constexpr u32 HIGH_BYTES = 0;

  // One factor for both the bias and the scale could overflow.
  __device__ void prepare(const Span& span, u32) {
    correction = power_of_two_twice(HALF_BIAS - EXPONENT_BIAS);
    scale = pack_halves(power_of_two(span.scale), power_of_two(span.scale));
  }

  __device__ u32 convert(u32 pair) const {
    return fma_halves(fma_halves(move_to_halves(pair), correction, SIGNS), scale, SIGNS);
  }
#endif

  __device__ Words operator()(const Span& span, int piece) const {
    Words pairs = span.spread(piece, HIGH_BYTES);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) pairs.at[pair] = convert(pairs.at[pair]);
    return pairs;
  }
};
#endif
#endif
