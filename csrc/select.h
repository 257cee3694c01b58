// Finds the largest logits in linear time, without sorting the vocabulary. No input holds NaN.
#pragma once

#include <cstdint>

namespace firstlight {

// Moves the ids of the k largest logits to the start of `ids`, largest first, lowest id first
// among equals. `ids` has room for `vocab`.
void find_top(const float* logits, int64_t vocab, int64_t k, int32_t* ids);

// The k-th largest logit. `ids` is scratch with room for `vocab`.
float kth_largest(const float* logits, int64_t vocab, int64_t k, int32_t* ids);

// The logit of the token at which the weights, taken from the largest logit down, reach `share`
// of `total`. Each weight is exp(logit - peak). `ids` is scratch with room for `vocab`.
float nucleus_floor(const float* logits, const float* weights, int64_t vocab, float peak,
                    double total, double share, int32_t* ids);

}  // namespace firstlight
