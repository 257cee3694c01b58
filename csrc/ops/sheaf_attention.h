// Some queries of one KV head meet a sheaf of four pages: scores, their weights, and the weighted values.
//
// A few queries read the cache where it lies, at the speed of memory. Many share a copy that is widened to float32 in
// the L1 cache. Either way a query's sums run over its dimensions and its tokens in the same order.
#pragma once

#include "ops/leaf_product.h"
#include "ops/softmax.h"

namespace firstlight {
namespace {

constexpr int64_t kSheaf = kStreams * kPage;
constexpr int64_t kMinWidenedQueries = 24;

// [from, until), of numbers that are not negative.
struct Range {
  int64_t from, until;

  int64_t size() const { return until - from; }
  bool empty() const { return until <= from; }
  Range within(Range other) const { return {std::max(from, other.from), std::min(until, other.until)}; }
  Range in_whole(int64_t power_of_two) const {
    return {from & -power_of_two, (until + power_of_two - 1) & -power_of_two};
  }
};

// Those that hold some tokens of one sheaf.
template <class T>
NextPages pages_of(const Pages<T>& pages, Range tokens) {
  NextPages next{{}, tokens.empty() ? 0 : pages.page_bytes()};
  for (int64_t i = 0; i < kStreams; ++i) {
    const int64_t token = std::min(tokens.from + i * kPage, tokens.until - 1);
    next.pages[i] = reinterpret_cast<const char*>(pages.keys(token / kPage));
  }
  return next;
}

struct QueryBlock {
  Rows queries;  // scaled, so that scores are in units of log 2
  int64_t count;
  int64_t dim;
  const Range* seen;  // [count], in rising order
  float* scores;      // [count, kSheaf]
  float* widened;     // [widened_floats]

  static int64_t widened_floats(int64_t width) { return kSheaf * width; }
};

// Tokens and pages count from the start of the sheaf.
template <class T>
class SheafAttention {
 public:
  SheafAttention(const Pages<T>& pages, const QueryBlock& block, int64_t origin, const Partials& sums,
                   NextPages& next)
      : pages_(pages),
        block_(block),
        scores_{block.scores, kSheaf},
        sums_(sums),
        next_(next),
        origin_(origin),
        tiles_(ceil_div(block.count, kMaxRows)),
        used_(pages_holding(seen(0, block.count))) {
    for (int64_t page = used_.from; page < used_.until; ++page) keys_[page] = pages.keys(origin / kPage + page);
  }

  void run() const {
    const bool widens = block_.count >= kMinWidenedQueries;
    widens || pages_.holds_latents() ? score_widened() : score_in_place();
    widens ? add_values_widened() : add_values_in_place();
    next_.fetch(next_.bytes);
  }

 private:
  // A score may be this far above the level before that is raised, which is then seldom.
  static constexpr float kHeadroom = 8;
  static constexpr int64_t kColumnsAtOnce = kMaxPanels * kPanel;

  static Range pages_holding(Range tokens) { return {tokens.from / kPage, ceil_div(tokens.until, kPage)}; }
  T* values(int64_t page) const { return pages_.values_beside(keys_[page]); }

  // What any of these queries sees. Other slots may hold anything, NaN included.
  Range seen(int64_t first, int64_t count) const {
    const Range all{block_.seen[first].from - origin_, block_.seen[first + count - 1].until - origin_};
    return all.within({0, kSheaf});
  }

  // Calls body(first query, height, tokens) on the tiles of queries that see any.
  template <class Body>
  FL_INLINE void for_tiles(const Body& body) const {
    for_row_tiles(block_.count, [&](int64_t q, int64_t height) {
      if (const Range tokens = seen(q, height); !tokens.empty()) body(q, height, tokens);
    });
  }

  void score_in_place() const {
    for_tiles([&](int64_t q, int64_t height, Range tokens) {
      const Range pages = pages_holding(tokens);
      const Rows x{block_.queries[q], block_.queries.stride}, out{scores_[q] + pages.from * kPage, kSheaf};
      multiply_leaves<T>({x, keys_ + pages.from, kPage, block_.dim, out, false, &next_, tiles_}, height, pages.size());
      weigh(q, height, tokens);
    });
  }

  void add_values_in_place() const {
    const int64_t pitch = pages_.width();
    for_tiles([&](int64_t q, int64_t height, Range tokens) {
      for (int64_t first = tokens.from, end; first < tokens.until; first = end) {
        end = std::min(tokens.until, (first | (kPage - 1)) + 1);
        for (int64_t d = 0; d < sums_.width; d += kColumnsAtOnce) {
          const T* panels[kMaxPanels];
          const T* const line = values(first / kPage) + first % kPage * pitch + d;
          for (int i = 0; i < kMaxPanels; ++i) panels[i] = line + i * kPanel;
          const Rows weights{scores_[q] + first, kSheaf}, out{sums_.values()[q] + d, sums_.values().stride};
          multiply_leaves<T>({weights, panels, pitch, end - first, out, true, &next_, tiles_}, height,
                             std::min(kColumnsAtOnce, sums_.width - d) / kPanel);
        }
      }
    });
  }

  static void multiply_widened(const Product<CachedFloats>& p, int64_t height, int64_t panels) {
    if (height == kMaxRows) return multiply_panels<CachedFloats, kMaxRows>(p, 0, panels);
    multiply<Plain<float>>({p.x, p.x_stride, p.panels, p.line_stride, p.depth, p.out, p.out_stride, p.accumulate},
                           height, panels);
  }

  void widen_keys(const T* leaf, float* panel) const {
    const int64_t width = pages_.width(), size = block_.dim * kPage;
    if (!pages_.holds_latents()) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < size; i += kLanes) store(panel + i, load(leaf + i));
      return;
    }
    for (int64_t d = 0; d < width; d += kLanes) {
      for (int token = 0; token < kPage; ++token) {
        const Floats latent = load(leaf + token * width + d);
        for (int lane = 0; lane < kLanes; ++lane) panel[(d + lane) * kPage + token] = latent[lane];
      }
    }
  }

  void score_widened() const {
    const float* panels[kStreams];
    for (int64_t page = used_.from; page < used_.until; ++page) {
      float* const panel = block_.widened + page * kPage * pages_.width();
      widen_keys(keys_[page], panel);
      panels[page] = panel;
    }
    const int64_t share = next_.bytes / tiles_ / 2;
    for_tiles([&](int64_t q, int64_t height, Range tokens) {
      const Range pages = pages_holding(tokens);
      next_.fetch(share);
      multiply_widened({block_.queries[q], block_.queries.stride, panels + pages.from, kPanel, block_.dim,
                        scores_[q] + pages.from * kPage, kSheaf, false},
                       height, pages.size());
      weigh(q, height, tokens);
    });
  }

  // To [panel][token][16 dimensions].
  void widen_values(int64_t d, int64_t panels) const {
    const int64_t pitch = pages_.width();
    for (int64_t page = used_.from; page < used_.until; ++page) {
      for (int64_t panel = 0; panel < panels; ++panel) {
        const T* from = values(page) + d + panel * kPanel;
        float* to = block_.widened + (panel * kSheaf + page * kPage) * kPanel;
#pragma GCC unroll 4
        for (int token = 0; token < kPage; ++token, from += pitch, to += kPanel) {
          for (int lane = 0; lane < kPanel; lane += kLanes) store(to + lane, load(from + lane));
        }
      }
    }
  }

  void add_values_widened() const {
    const int64_t share = next_.bytes / tiles_ / 2;
    for (int64_t d = 0; d < sums_.width; d += kColumnsAtOnce) {
      const int64_t count = std::min(kColumnsAtOnce, sums_.width - d) / kPanel;
      widen_values(d, count);
      for_tiles([&](int64_t q, int64_t height, Range tokens) {
        const float* panels[kMaxPanels];
        for (int i = 0; i < kMaxPanels; ++i) panels[i] = block_.widened + (i * kSheaf + tokens.from) * kPanel;
        next_.fetch(share);
        multiply_widened({scores_[q] + tokens.from, kSheaf, panels, kPanel, tokens.size(), sums_.values()[q] + d,
                          sums_.values().stride, true},
                         height, count);
      });
    }
  }

  // Turns a tile's scores into weights, with zeros where a query sees less than the tile.
  void weigh(int64_t first, int64_t height, Range tile) const {
    for (int64_t q = first; q < first + height; ++q) {
      const Range own = seen(q, 1);
      if (own.size() == kSheaf) {
        weigh_query(q, {0, kSheaf});  // for the compiler to unroll
      } else if (own.empty()) {
        std::fill_n(scores_[q], kSheaf, 0.0f);
      } else {
        weigh_query(q, own);
        fill_around(scores_[q], own, tile, 0);
      }
    }
  }

  FL_INLINE void weigh_query(int64_t q, Range own) const {
    float* const scores = scores_[q];
    const Range whole = own.in_whole(kLanes);
    apply_scales(scores, whole, false);
    fill_around(scores, own, whole, -kInfinity);
    const float highest = highest_score(scores + whole.from, whole.size());
    if (__builtin_expect(highest > sums_.level(q) + kHeadroom, 0)) sums_.raise_level(q, highest);
    const Floats mass = weigh_scores(scores + whole.from, whole.size(), sums_.level(q));
    store(sums_.masses(q), load(sums_.masses(q)) + mass);
    apply_scales(scores, whole, true);
  }

  // Of an int8 cache, to whole vectors of tokens.
  FL_INLINE void apply_scales(float* scores, Range tokens, bool of_values) const {
    if (!Pages<T>::kScaled) return;
    for (int64_t i = tokens.from; i < tokens.until; i += kLanes) {
      const float* scales = pages_.scales(of_values ? values(i / kPage) : keys_[i / kPage]);
      store(scores + i, load(scores + i) * load(scales + i % kPage));
    }
  }

  static FL_INLINE void fill_around(float* scores, Range inner, Range outer, float value) {
    for (int64_t i = outer.from; i < inner.from; ++i) scores[i] = value;
    for (int64_t i = inner.until; i < outer.until; ++i) scores[i] = value;
  }

  const Pages<T> pages_;
  const QueryBlock block_;
  const Rows scores_;
  const Partials sums_;
  NextPages& next_;
  const int64_t origin_, tiles_;
  const Range used_;  // the pages
  T* keys_[kStreams];
};

}  // namespace
}  // namespace firstlight
