// The KV layout.
//
// A block of one layer is [kv head][page of 16 tokens], and a page is two leaves of one size:
//
//   keys    [padded head_dim][16 tokens]    a panel whose columns are tokens
//   values  [16 tokens][padded head_dim]    panels whose columns are dimensions
//
// with head_dim padded to whole panels. Neither product of attention then sums across lanes.
// In an int8 cache each leaf ends with a float32 scale for each of its tokens.
// A page of latents has only the second leaf, from which a reader transposes the first.
#pragma once

#include <cmath>
#include <type_traits>

#include "ops/tile.h"

namespace firstlight {
namespace {

constexpr int kPage = kPanel;

// A code, from -127 to 127, is stored as that plus 128.
enum class Code : uint8_t {};
constexpr float kLargestCode = 127, kZeroCode = 128;

FL_INLINE Floats load(const Code* p) {
  return __builtin_convertvector(bits_as<Ints>(widen(read_as<Bytes>(p))), Floats) - kZeroCode;
}

// Rounds to the nearest code, and ties to the even one: the sum has the code in its lowest byte.
FL_INLINE void store(Code* p, Floats x) {
  write_as(p, __builtin_convertvector(bits_as<Words>(x + (0x1.8p23f + kZeroCode)), Bytes));
}

// Calls body with a value of the type of the cache's elements.
template <class Body>
FL_INLINE void with_element(const KvCache& cache, const Body& body) {
  cache.scaled ? body(Code{}) : with_type(cache.dtype, body);
}

// One head of one sequence.
template <class T>
class Pages {
 public:
  static constexpr bool kScaled = std::is_same_v<T, Code>;

  Pages(const KvCache& cache, int64_t row, int64_t head)
      : dim_(cache.head_dim),
        width_(round_up(dim_, kPanel)),
        keys_size_(cache.latent_rank ? 0 : leaf_size()),
        pages_per_block_(static_cast<uint32_t>(cache.block_size / kPage)),
        first_(static_cast<T*>(cache.data) + head * pages_per_block_ * 2 * leaf_size()),
        table_(cache.block_table + cache.table_starts[row]),
        block_stride_(cache.block_stride) {}

  int64_t width() const { return width_; }
  int64_t leaf_size() const { return kPage * (width_ + (kScaled ? sizeof(float) : 0)); }
  int64_t page_bytes() const { return (keys_size_ + leaf_size()) * sizeof(T); }
  bool holds_latents() const { return keys_size_ == 0; }

  T* keys(uint32_t page) const {
    return first_ + table_[page / pages_per_block_] * block_stride_ +
           page % pages_per_block_ * (keys_size_ + leaf_size());
  }
  T* values_beside(T* keys) const { return keys + keys_size_; }
  float* scales(T* leaf) const { return reinterpret_cast<float*>(leaf + kPage * width_); }

  // A latent is passed as both.
  void write(int64_t position, const float* k, const float* v) const {
    const int64_t token = position % kPage;
    T* const keys = this->keys(position / kPage);
    T* const values = values_beside(keys);
    const float v_factor = write_scale(values, token, v);
    for (int64_t d = 0; d < dim_; d += kLanes) {
      store(values + token * width_ + d, load_up_to(v + d, dim_ - d) * v_factor);
    }
    if (holds_latents()) return;
    const float k_factor = write_scale(keys, token, k);
    for (int64_t d = 0; d < dim_; d += kLanes) {
      T narrow[kLanes];
      store(narrow, load_up_to(k + d, dim_ - d) * k_factor);
      for (int lane = 0; lane < kLanes; ++lane) keys[(d + lane) * kPage + token] = narrow[lane];
    }
  }

 private:
  static constexpr float kLeastMagnitude = 0x1p-40f;  // times the least weight, a scale is still a normal number

  // Returns what turns x into elements.
  float write_scale(T* leaf, int64_t token, const float* x) const {
    if (!kScaled) return 1;
    const float scale = std::max(largest_magnitude(x, dim_), kLeastMagnitude) / kLargestCode;
    scales(leaf)[token] = scale;
    return 1 / scale;
  }

  const int64_t dim_, width_, keys_size_;
  const uint32_t pages_per_block_;
  T* const first_;
  const int32_t* const table_;
  const int64_t block_stride_;
};

}  // namespace
}  // namespace firstlight
