// Moves rows about: into the slot table, out of the embedding, and into and out of the head.
#include <head.cuh>
#include <step.cuh>

extern "C" __global__ void edit_table(const Step* step, int* table) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < step->num_edits; i += gridDim.x * blockDim.x)
    table[step->edits()[i].cell] = step->edits()[i].slot;
}

// One block per row of the bucket. Either table may be null.
extern "C" __global__ void embed(const Step* step, const int* last_tokens, const Scalar* embedding, float scale,
                                 const float* positions, i64 width, float* residual) {
  float* out = residual + blockIdx.x * width;
  if (blockIdx.x >= step->num_tokens) {
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = 0.0f;
    return;
  }
  Token token = step->tokens()[blockIdx.x];
  i64 from = (token.id < 0 ? last_tokens[token.row] : token.id) * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x)
    out[i] = (embedding ? widen(embedding[from + i]) * scale : 0.0f) +
             (positions ? positions[token.position * width + i] : 0.0f);
}

extern "C" __global__ void gather(const HeadRow* rows, const Scalar* hidden, i64 width, Scalar* gathered) {
  const Scalar* from = hidden + rows[blockIdx.x].source * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) gathered[blockIdx.x * width + i] = from[i];
}

// One block for every 4 * blockDim.x logits. Mirrors `logprobs.shape_logits`.
extern "C" __global__ void shape_logits(float4* logits, float scale, float cap) {
  auto shaped = [&](float logit) { return cap ? tanhf(logit * (scale / cap)) * cap : logit * scale; };
  float4& four = logits[(i64)blockIdx.x * blockDim.x + threadIdx.x];
  four = {shaped(four.x), shaped(four.y), shaped(four.z), shaped(four.w)};
}
