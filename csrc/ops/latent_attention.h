// Multi-head latent attention. Keys and values are never expanded: each query is mapped into the
// space of the latents, all heads attend over those, and each result is mapped back.
#pragma once

#include "ops/attention.h"
#include "ops/linear.h"

namespace firstlight {
namespace {

// Adjacent values pair up. Queries and keys both come out reordered, which their product ignores.
inline void rotate_adjacent(const float* x, const float* rotation, int64_t pairs, float* out) {
  for (int64_t i = 0; i < pairs; ++i) {
    out[i] = x[2 * i];
    out[pairs + i] = x[2 * i + 1];
  }
  rotate(out, rotation, pairs);
}

inline void latent_attend(Context& context, const LatentAttend& op, int64_t rows) {
  const KvCache& cache = op.cache;
  const int64_t dim = cache.head_dim, rank = cache.latent_rank, pairs = (dim - rank) / 2;
  const int64_t plain_dim = op.absorb[0].inputs, q_dim = plain_dim + 2 * pairs, value_dim = op.expand[0].outputs;
  // A row has its queries, its key, and what each head gathers.
  const int64_t width = (op.heads + 1) * dim + op.heads * rank;
  const Rows queries{context.between.get<float>(rows * width), width};
  const Rows keys{queries.data + op.heads * dim, width}, gathered{keys.data + dim, width};

  context.pool.for_each(rows, 8, [&](int64_t row, int) {
    for (int64_t head = 0; head < op.heads; ++head) {
      rotate_adjacent(op.q[row] + head * q_dim + plain_dim, op.rotation[row], pairs, queries[row] + head * dim + rank);
    }
    normalise(op.kv[row], op.norm, keys[row], rank);
    rotate_adjacent(op.kv[row] + rank, op.rotation[row], pairs, keys[row] + rank);
  });

  const auto map_heads = [&](const Matrix* matrices, Rows x, int64_t x_dim, Rows out, int64_t out_dim) {
    Job* jobs = context.jobs.get<Job>(op.heads);
    for (int64_t head = 0; head < op.heads; ++head) {
      jobs[head] = {matrices + head, {x.data + head * x_dim, x.stride}, nullptr, rows, nullptr,
                    {out.data + head * out_dim, out.stride}};
    }
    multiply_jobs(context, jobs, op.heads);
  };
  map_heads(op.absorb, op.q, q_dim, queries, dim);
  attend_to_cache(context, {queries, keys, keys, {}, op.heads, false, op.scale, gathered}, cache, rows);
  map_heads(op.expand, gathered, rank, op.out, value_dim);
}

}  // namespace
}  // namespace firstlight
