// The embedding lookup that starts a step, and the features of images that take the place of some embeddings.
#include <step.cuh>

// out = embedding[token] * scale + position_embedding[position]. Either table may be null.
// Of `embedding`, whose rows are `table_width` long, it takes `width` columns from `first_column` on.
// One block for each row of the padded step. Padding rows become zeros.
extern "C" __global__ void embed(const Step* step, const int* last_tokens, const Scalar* embedding, i64 table_width,
                                 i64 first_column, float scale, const float* position_embedding, i64 width,
                                 float* out) {
  float* out_row = out + blockIdx.x * width;
  if (blockIdx.x >= step->num_tokens) {
    for (int i = threadIdx.x; i < width; i += blockDim.x) out_row[i] = 0.0f;
    return;
  }
  Token token = step->tokens()[blockIdx.x];
  int id = token.id < 0 ? last_tokens[token.req_index] : token.id;  // see LAST_SAMPLED in batch.py
  i64 row_start = id * table_width + first_column;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    float of_token = embedding ? to_float(embedding[row_start + i]) * scale : 0.0f;
    float of_position = position_embedding ? position_embedding[token.position * width + i] : 0.0f;
    out_row[i] = of_token + of_position;
  }
}

// Writes `width` columns of each image token's feature over its row of `residual`, or adds them to it.
// One block for each row of the padded step. The rows of text tokens are left as they are.
extern "C" __global__ void apply_features(const Step* step, const float* features, i64 feature_width, i64 first_column,
                                          i64 adds, i64 width, float* residual) {
  if (blockIdx.x >= step->num_tokens) return;
  int feature_row = step->extras()[blockIdx.x].feature_row;
  if (feature_row < 0) return;  // see NO_FEATURE in batch.py
  const float* feature = features + feature_row * feature_width + first_column;
  float* row = residual + blockIdx.x * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) row[i] = adds ? row[i] + feature[i] : feature[i];
}
