// The library's C interface. src/firstlight/kernels/cpu/library.py mirrors every declaration here.
//
// An operation is a struct of arguments and runs over `rows` rows, given at the call. Nothing in
// a struct changes from step to step, so a list of calls can be recorded once and replayed.
// Activations are float32. The binding checks shapes; nothing is checked here.
#pragma once

#include <cstdint>

namespace firstlight {

enum Dtype : int64_t { kFloat32, kFloat16, kBfloat16 };
enum Codes : int64_t { kNotQuantized, kFp8, kInt8, kInt4, kInt5, kInt6 };
enum Shift : int64_t { kCentred, kZeroPoints, kOffsets };

// Activations that may be some of the columns of a wider array.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// Weights in panels of 16 outputs; ops/matrix.h, ops/codes.h and ops/integer_layout.h have the layouts. A gated
// matrix holds the rows of a gate and then those of an up projection, and yields silu(gate) * up.
struct Matrix {
  void* data;   // zeroed before the first write
  Dtype dtype;  // of the weights, or of their scales
  int64_t outputs;
  int64_t inputs;
  int64_t gated;
  Codes codes;
  int64_t group_size;  // inputs that share a scale; at most kMaxGroup
  Shift shift;
  int64_t integer;       // its inputs are rounded, and multiplied as integers
  const int32_t* order;  // [inputs], or null: stored column j multiplies x[order[j]]
};

constexpr int64_t kMaxGroup = 128;

// One layer's keys and values, and where this step's rows sit in them; see ops/kv_cache.h.
struct KvCache {
  void* data;
  Dtype dtype;           // of the elements, or of their scales
  int64_t scaled;        // the elements are 8-bit codes, with float32 scales
  int64_t block_stride;  // elements from one block to the next
  int64_t block_size;    // a multiple of 16
  int64_t kv_heads;
  int64_t head_dim;
  int64_t latent_rank;          // if not 0, there are only keys, and this much of each is its value
  int64_t window;               // 0: attend to the whole context
  const int32_t* positions;     // [rows]
  const int32_t* table_starts;  // [rows]; equal for the rows of one sequence, which are adjacent
  const int32_t* block_table;   // the sequences' tables, end to end
};

// One recurrent layer's states; see ops/recurrence.h.
struct StateCache {
  Rows data;                 // one row per slot
  const int32_t* positions;  // [rows]; position 0 starts from zeros
  const int32_t* slots;      // [rows]; equal for the rows of one sequence, which are adjacent
};

// Keys and values that every query sees whole; see ops/full_attention.h.
struct FullContext {
  void* data;
  Dtype dtype;
  int64_t tokens;
  int64_t heads;
  int64_t head_dim;
};

struct Norm {
  const float* weight;  // null where a norm is optional and absent
  double eps;
};

struct Pack {
  Matrix matrix;
  const void* values;  // [rows, inputs], in the matrix's dtype
  int64_t first_row;
};

struct PackCodes {
  Matrix matrix;
  const uint8_t* codes;  // [rows, inputs]
  const void* scales;    // [rows, groups], in the matrix's dtype
  const uint8_t* zeros;  // [rows, groups]: zero points, or the bytes of offsets in the matrix's dtype; or null
  int64_t first_row;
};

struct RoundWeights {
  Rows values;
  uint8_t* codes;  // [rows, inputs]
  void* scales;    // [rows, groups], float16
  int64_t inputs;
  int64_t group_size;
  int64_t middle;
};

struct Embed {
  Matrix matrix;
  const int32_t* token_ids;  // [rows]
  float* out;                // [rows, inputs]
};

struct Linear {
  Matrix matrix;
  Rows x;
  const float* bias;  // one per stored row, or null
  Rows out;
};

struct SiluMultiply {
  Rows gate;
  Rows up;
  Rows out;
  int64_t width;
};

struct RmsNorm {
  Rows x;
  Rows residual;  // if not null, x is added to it and the sum is what gets normalised
  Norm norm;
  Rows out;
  int64_t width;
};

struct Rotation {
  const int32_t* positions;  // [rows]
  const float* frequencies;  // [pairs]
  float* out;                // [rows, 2 * pairs]: cosines, then sines
  int64_t pairs;
  double scale;
};

// What is done to a query or key head before it is used.
struct HeadTransform {
  Norm q_norm;
  Norm k_norm;
  Rows rotation;
  int64_t pairs;  // may be 0
};

struct Attend {
  KvCache cache;
  Rows qkv;  // query heads, each with its gate if gated, key heads, value heads
  HeadTransform transform;
  Rows out;
  int64_t heads;
  int64_t gated;
  double scale;
};

struct LatentAttend {
  KvCache cache;
  Rows q;   // per head: plain dimensions, then those that turn
  Rows kv;  // the latent, then the key that turns
  Rows rotation;
  Norm norm;
  const Matrix* absorb;  // [heads]
  const Matrix* expand;  // [heads]
  Rows out;
  int64_t heads;
  double scale;
};

struct GatedDelta {
  StateCache state;
  Rows qkv;
  Rows z;
  Rows b;
  Rows a;
  const float* conv;     // [conv_size, channels]
  const float* a_log;    // [value_heads]
  const float* dt_bias;  // [value_heads]
  Norm norm;
  Rows out;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t conv_size;
};

struct Lightning {
  StateCache state;
  Rows qkv;
  Rows gate;
  HeadTransform transform;
  const float* rates;  // [heads]
  Norm norm;
  Rows out;
  int64_t heads;
  int64_t head_dim;
  int64_t norm_groups;
};

struct Route {
  Rows logits;
  const float* bias;  // [experts], or null
  int32_t* ids;       // [rows, top_k]
  float* weights;     // [rows, top_k]
  int64_t experts;
  int64_t top_k;
  int64_t groups;  // 0: softmax scores; otherwise sigmoids
  int64_t top_groups;
  int64_t renormalize;
  double scale;
};

struct Expert {
  Matrix gate;
  Matrix up;  // unused if `gate` is a gated matrix
  Matrix down;
};

struct Experts {
  Rows x;
  const int32_t* ids;    // [rows, top_k]; one that is no index into `experts` adds nothing
  const float* weights;  // [rows, top_k]
  const Expert* experts;
  Rows shared;       // or null
  Rows shared_gate;  // or null
  Rows out;
  int64_t count;
  int64_t top_k;
};

struct Draw {
  double temperature;  // 0: take the most likely token
  double min_p;
  double top_k;  // 0: no limit
  double top_p;
  double uniform;  // in [0, 1)
};

constexpr int32_t kNotFinite = -1;
constexpr int32_t kAllMasked = -2;

struct Sample {
  float* logits;       // [rows, vocab]; left scaled and truncated, as drawn from
  const Draw* draws;   // [rows]
  int32_t* token_ids;  // [rows]; or kNotFinite, kAllMasked
  int64_t vocab;
};

struct Score {
  const float* logits;       // [rows, vocab]
  const int32_t* token_ids;  // [rows]
  float* log_totals;         // [rows]: logsumexp
  int32_t* ranks;            // [rows]: of each row's token, from 1
  int32_t* top_ids;          // [rows, top]
  int64_t vocab;
  int64_t top;
};

struct RotationOnAxes {
  Rotation rotation;    // with the positions on the first axis
  const int32_t* axes;  // [pairs]
  int64_t axis_stride;  // from a position to the same row's on the next axis
};

struct Rotate {
  Rows x;  // changes in place
  Rows rotation;
  int64_t heads;
  int64_t head_dim;
  int64_t pairs;
};

struct LayerNorm {
  Rows x;
  Rows residual;  // as in RmsNorm
  Norm norm;
  const float* bias;
  Rows out;
  int64_t width;
};

struct Gelu {
  Rows x;  // changes in place
  int64_t width;
  int64_t exact;  // 0: the form with tanh
};

struct Depthwise {
  Rows x;               // size - 1 + rows of them
  const float* weight;  // [size, width]
  const float* bias;
  Rows out;
  int64_t width;
  int64_t size;
};

struct WriteContext {
  FullContext context;
  Rows k;
  Rows v;
  int64_t first;  // the token of the first row
};

struct AttendFully {
  FullContext context;
  Rows q;
  Rows out;
};

// For these two, the rows are whole texts, each from position 0.
struct AttendWithinTexts {
  Rows qkv;                  // query heads, key heads, value heads
  const int32_t* positions;  // [rows]
  Rows out;
  int64_t heads;
  int64_t head_dim;
};

enum PoolingMode : int64_t { kFirstRow, kMeanOfRows, kMaxOfRows };

struct PoolTexts {
  Rows x;                    // each text's last row is overwritten with its result
  const int32_t* positions;  // [rows]
  int64_t width;
  PoolingMode mode;
};

constexpr int64_t kMaxAdapterRank = 512;

// What an adapter adds to one of several fused projections: scale * up * down * x.
struct LowRank {
  Matrix down;  // its outputs are the rank, which is 0 if the adapter leaves this projection alone
  Matrix up;
  double scale;
  int64_t first_output;
};

struct AddAdapters {
  Rows x;
  const int32_t* slots;  // [rows]; negative for a row that has no adapter
  const LowRank* table;  // [slots, parts]; it may change between calls
  int64_t parts;
  Rows out;  // added to
};

enum Op : int64_t {
  kPack,
  kPackCodes,
  kEmbed,
  kLinear,
  kSiluMultiply,
  kRmsNorm,
  kRotation,
  kAttend,
  kLatentAttend,
  kGatedDelta,
  kLightning,
  kRoute,
  kExperts,
  kSample,
  kScore,
  kRotationOnAxes,
  kRotate,
  kLayerNorm,
  kGelu,
  kDepthwise,
  kWriteContext,
  kAttendFully,
  kAddAdapters,
  kAttendWithinTexts,
  kPoolTexts,
  kRoundWeights,
};

struct Call {
  Op op;
  const void* args;
};

class Context;

#pragma GCC visibility push(default)
extern "C" {
// Rungs are numbered fastest first. The name is null past the last one.
const char* fl_rung_name(int64_t rung);
int64_t fl_rung_runs_here(int64_t rung);
// Whether this CPU multiplies subnormal numbers at full speed, which ops/codes.h can exploit.
int64_t fl_subnormals_are_fast();
// Null when the threads cannot be started. A context serves one caller at a time.
Context* fl_open(int64_t rung, int64_t threads, int64_t fast_subnormals);
void fl_close(Context* context);
// Returns 0, or 1 when scratch memory ran out.
int64_t fl_run(Context* context, const Call* calls, int64_t count, int64_t rows);
// The operations that this process has finished. Any thread may ask.
int64_t fl_progress();
}
#pragma GCC visibility pop

}  // namespace firstlight
