// The engines that a device provides. Ops are written once, on top of them (see engines.h).
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>

#include "core/dimensions.h"
#include "core/formula.h"
#include "core/tensor.h"
#include "loops/frame.h"
#include "loops/launch.h"

namespace gs {

inline constexpr int kMaxOperands = 4;
inline constexpr int kMaxResults = 3;

// Takes a flat position in a job to an offset in one of its operands. Axes run from the innermost
// outward, and are merged where they can be: a dense operand and a scalar both have rank 1.
struct Indexer {
  int rank = 1;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];

  GS_INLINE int64_t operator()(int64_t position) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank - 1; ++axis) {
      offset += position % sizes[axis] * strides[axis];
      position /= sizes[axis];
    }
    return offset + position * strides[rank - 1];
  }
};

struct Operand {
  const void* data;  // Null for a constant.
  double constant;
  DType dtype;
  Indexer at;
};

struct Operands {
  int count = 0;
  DType compute = DType::kFloat32;
  Operand items[kMaxOperands];
};

// A dense result, and the formula that fills it.
struct Result {
  Formula formula;
  void* data;
  DType dtype;
};

// result[i] = formula(operands at i), for each result. A lone result may overwrite an operand.
struct MapJob {
  Operands operands;
  int64_t size;
  int result_count = 0;
  Result results[kMaxResults];
};

enum class Fold { kSum, kMax, kMin };

template <class T>
GS_INLINE T combine(Fold fold, T a, T b) {
  return fold == Fold::kSum   ? a + b
         : fold == Fold::kMax ? math::maximum(a, b)
                              : math::minimum(a, b);
}

// The fold of no values.
GS_INLINE double identity_of(Fold fold) {
  return fold == Fold::kSum ? 0 : fold == Fold::kMax ? -GS_INFINITY : GS_INFINITY;
}

// result[o, i] = (the fold over r of formula(operands at [o, r, i])) / divisor. No extent is 0.
struct ReduceJob {
  Operands operands;
  int64_t outer, length, inner;
  Fold fold;
  double divisor;
  Result result;
};

// One side of a matrix product: many matrices, and a way to each one's elements.
struct Matrices {
  const void* data;
  DType dtype;
  int64_t row_stride, column_stride;
  Indexer matrix;  // From batch * terms + term, to the number of a matrix.
};

// c[batch] = bias + the sum over terms of a[batch, term] (m x k) times b[batch, term] (k x n).
// The terms * k products behind each element are cut into segments, and c has the shape
// [batches, segments, m, n]. No extent is 0.
struct ProductJob {
  // That of c. It is summed in the compute type of that.
  DType dtype;
  Matrices a, b;
  int64_t batches, terms, m, n, k;
  int64_t segments, segment_depth;
  void* c;
  // Only a job of one segment has these. `activated` receives activation(c), and may be c.
  const void* bias = nullptr;  // Of the type of c.
  Formula activation = kIdentity;
  void* activated = nullptr;
};

// One axis of a contraction, and the stride of each tensor along it, which is 0 if that lacks it.
struct ContractedAxis {
  int64_t length, result, left, right;
};
using ContractedAxes = std::vector<ContractedAxis>;

// result = the sum of left * right over the axes that it lacks, in the order of those.
struct ContractionJob {
  DType dtype;
  ContractedAxes axes;
  void* result;
  const void *left, *right;
  // Whether equal windows must give equal bits.
  bool keeps_ties;
};

// A network must fit in the cache, and one row of it in a GPU's shared memory.
inline constexpr int kMaxNetworkLayers = 32, kMaxNetworkWidth = 128, kMaxNetworkFeatures = 768;

// The size, near `wanted`, that cuts so many items into a power of two of parts. Those share out
// evenly among the usual numbers of threads.
inline int64_t even_share(int64_t items, int64_t wanted) {
  int64_t parts = 1;
  while (2 * (items / parts) > 3 * wanted) parts *= 2;
  return std::max<int64_t>(ceil_div(items, parts), 1);
}

// A CPU takes rows through many steps in strips of a multiple of this, which any tile divides.
inline constexpr int64_t kStripRows = 48;

// The rows of one task. There are enough for the threads, each repays its own copy of the totals,
// and none is so long that its sums would drift. They depend on the shape alone, as results must.
// Each row meets so many weights.
inline int64_t segment_rows_for(int64_t rows, int64_t weights) {
  const int64_t worth_a_thread = std::max<int64_t>((1 << 18) / std::max<int64_t>(weights, 1), 16);
  const int64_t least = std::min(std::clamp<int64_t>(rows / 4, 2 * kStripRows, 8 * kStripRows),
                                 std::max(rows / 2, worth_a_thread));
  return even_share(rows, std::clamp<int64_t>(rows / 64, least, 4096));
}

// The same for rows that go through all steps of a loop, so that even a few repay a thread.
inline int64_t segment_rows_of_loop(int64_t rows) {
  return even_share(rows, std::max(std::clamp<int64_t>(rows / 2, 4, 24), rows / 16));
}

struct NetworkLayer {
  int inputs, outputs;
  const void *weights, *bias;
  Formula activation;
  // Gives the gradient of the activation's input, from that of its result and what was kept: the
  // result if the activation is piecewise, and otherwise its slope.
  Formula chain;
  bool is_piecewise;
  // Where those lie among the kept features, and where its gradients lie in a share.
  int values_at, slopes_at, share_at;
};

// Dense layers in a row. It fills `y` or, if it has an `upstream` gradient, those of `dx` and
// `shares` that are not null. No extent is 0.
struct NetworkJob {
  DType dtype;  // That of all but `shares`, which have its compute type.
  int layer_count;
  NetworkLayer layers[kMaxNetworkLayers];
  // The last layer's results do not count as kept, and come after those that do.
  int kept_features = 0, parameter_count = 0;
  // More than one for jets of tanh (see math/jets.h). Each matrix holds one part after another.
  int parts = 1;
  int64_t rows, segments, segment_rows;
  const void* x;
  void* y = nullptr;
  // If it is not null, the kept features go here, one matrix after another.
  void* reserve = nullptr;
  const void* upstream = nullptr;
  void* dx = nullptr;
  void* shares = nullptr;  // Each segment's part of the gradients of all weights and biases.

  // Whether it reads `reserve` and `y`, in place of computing the layers again.
  GS_INLINE bool recalls() const { return upstream && y; }
};

// Pairs picks[b, o, j, :] with table[b, o, indices[b, j], :].
struct IndexJob {
  int64_t batches, outer, size, count, inner;
  DType dtype, index_type;
  const void* indices;
  void* table;
  void* picks;
};

// result[o, r, i] = the softmax along r of logits[o, r, i], or its logarithm. With an `upstream`
// gradient the result is the gradient of the logits, and `value` is what the first job gave.
struct SoftmaxJob {
  DType dtype;
  int64_t outer, length, inner;
  bool is_logarithm;
  const void *logits, *value, *upstream;
  void* result;
};

// A scatter of more indices than this to a table takes care over the rounding of its sums.
inline constexpr int64_t kPlainSumLength = 16;

GS_INLINE bool in_range(int64_t index, int64_t size) { return index >= 0 && index < size; }

// How much work a compiled nest of loops is (see loops/frame.h).
struct NestSize {
  // Which loop runs along the lanes of a vector, or along neighbouring threads.
  enum class Lanes { kGrid, kSweep, kInner };

  int64_t items, sweep;
  double step_cost;  // Of one step of the sweep, in operations on one value.
  Lanes lanes;
  int64_t max_segment_length;      // What the cache would like, or 0.
  int64_t min_segment_length = 1;  // A shorter one is slow, and only worth it for a few tasks.
  // The elements of the results that are folded along the sweep, and of those that are scattered
  // to.
  int64_t folded = 0, scattered = 0;
  // On a GPU: the steps of the loop that a team of threads can share, and how many items in a row
  // use the same tiles. Each is 0 if there is no such thing.
  int64_t team_steps = 0, tile_items = 0;
  // If each item goes through the steps of a loop, about how many. `step_cost` is that of them all.
  int64_t repeats = 0;
  // Whether it is part of a step that the host repeats.
  bool is_step = false;
};

struct NestCut {
  int64_t segments, segment_length, team_size;
};

// Where a nest adds up what it scatters: in so many copies of the result, of this type.
struct ScatterCopies {
  int64_t count;
  DType dtype;
};

// Compiled nests, matrix products and loops of those, which treat each row alone but for sums over
// all rows.
struct StripsJob {
  // All strips see one buffer, or each has rows that no other sees, or adds to its segment's copy.
  // A running total goes on from what it holds.
  enum class Role { kShared, kPrivate, kTotal, kRunningTotal };

  struct Buffer {
    Role role;
    void* data;
    int64_t bytes;      // Of one private row, or of a total.
    int64_t start = 0;  // Where a private one lies, in bytes for each row.

    bool is_total() const { return role >= Role::kTotal; }
  };

  struct Size {
    int64_t fixed, each_row;

    int64_t of(int64_t rows) const { return fixed + each_row * rows; }
  };

  struct Nest {
    std::vector<int64_t> buffers;
    Dimensions lengths;
    const void* code;
    Size items, sweep;
  };

  // It applies weights of this shape to rows, or sums over the rows to give that shape.
  struct Product {
    // Its result, each left and right factor, and any bias.
    std::vector<int64_t> buffers;
    int64_t inputs, outputs;
    bool sums_rows, transposes_weights, accumulates;
  };

  struct Contraction {
    // Its result, and its two factors.
    std::vector<int64_t> buffers;
    // For a strip of so many rows, and the number of the axis that runs along those.
    std::function<ContractedAxes(int64_t rows)> axes;
    size_t row_axis;
    bool keeps_ties;
  };

  // Its body is the steps after it, up to `end`. Its positions depend on the loops around it.
  struct Repeat {
    int64_t counter;
    std::function<Steps(const Lengths&)> positions;
    size_t end;
  };

  DType dtype = DType::kFloat32;
  int64_t rows, segments, segment_rows, private_row_bytes;
  // Even if they overflow the cache, since fewer would not repay reading the weights.
  int64_t least_strip_rows;
  // The numbers of the lengths that tell nests how many rows a strip has, and its first.
  int64_t counter, first;
  std::vector<Buffer> buffers;
  std::vector<std::variant<Nest, Product, Contraction, Repeat>> steps;
};

// For each row of keys, its places from the largest key down. NaN is largest, and ties keep their
// order.
struct SortJob {
  Tensor keys;
  int64_t rows, length;
  int64_t* order;
};

// So many samples for each item of the parameters, or the slopes of gamma draws. See core/draws.h.
struct DrawJob {
  enum class Kind { kGamma, kPoisson, kBinomial32, kBinomial64, kGammaSlope };

  Kind kind;
  DType dtype;
  int64_t samples, items;
  const int64_t* seed;
  const void* parameters[2];
  bool gives_integers;
  void* result;
};

// What elimination with partial pivoting makes of an n x n matrix, in n + 2 rows of n. The first
// starts with the determinant's sign and the logarithm of its size, and the second has the row that
// each step swapped with its own. Then comes U, and below its diagonal L, whose own is all ones.
template <class T>
struct LuFactors {
  T* summary;
  int64_t n;

  GS_INLINE static LuFactors of(T* all, int64_t matrix, int64_t n) {
    return {all + matrix * (n + 2) * n, n};
  }
  GS_INLINE T* pivots() const { return summary + n; }
  GS_INLINE T* triangles() const { return summary + 2 * n; }
  // Within the matrix, whatever a damaged plan has put there.
  GS_INLINE int64_t pivot(int64_t k) const {
    return pivots()[k] > k && pivots()[k] < n ? static_cast<int64_t>(pivots()[k]) : k;
  }

  GS_INLINE void summarize() const {
    double sign = 1, logarithm = 0;
    for (int64_t k = 0; k < n; ++k) {
      const double x = triangles()[k * n + k];
      sign *= (pivot(k) == k ? 1 : -1) * math::sign(x);
      logarithm += math::log(math::abs(x));
      summary[k] = 0;
    }
    summary[0] = sign, summary[1] = logarithm;
  }
};

// Gives each matrix its LuFactors, or the Cholesky factor of its lower triangle. That is all NaN
// below the diagonal unless the matrix is positive definite. n is at least 2.
struct FactorJob {
  DType dtype;
  bool is_cholesky;
  int64_t matrices, n;
  const void* a;
  void* factors;
};

// x[i] = the inverse of a[a_at(i)], or of its transpose, times b[b_at(i)]. No extent is 0.
struct SolveJob {
  // One triangle of `a` is read, or it holds LuFactors.
  enum class Form { kLower, kUpper, kLu };

  DType dtype;
  Form form;
  bool transposed;
  int64_t systems, n, columns;
  const void *a, *b;
  Indexer a_at, b_at;
  void* x;
};

// All blocks of a user's CUDA kernel. The device supplies the rest of the Launch.
struct LaunchJob {
  // For the tapes of one block, and on the CPU for those of all blocks that are under way.
  static constexpr int64_t kMaxTapeBytes = int64_t{4} << 30;

  // A buffer that several blocks add to, on the CPU.
  struct Sum {
    int buffer;
    DType dtype;
    bool is_also_used;
  };

  Launch launch;
  bool has_barriers, has_loops, is_serial, checks_races;
  // On a GPU, what each thread needs for the arrays that are too large for its stack.
  int64_t local_bytes;
  std::vector<Sum> sums;
};

class Device {
 public:
  virtual ~Device() = default;

  // Scratch memory, which may be released as soon as the last job that uses it has been issued.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;

  virtual void map(const MapJob& job) = 0;
  virtual void reduce(const ReduceJob& job) = 0;
  virtual void multiply(const ProductJob& job) = 0;
  // How many segments suit a product. The rest of the job is filled in.
  virtual int64_t segments_for(const ProductJob& job) const = 0;
  virtual void run_network(const NetworkJob& job) = 0;

  // Fills picks; an index out of range gives *fill, which may be null if there is no such index.
  virtual void gather(const IndexJob& job, const void* fill) = 0;
  // Adds picks to the table, which has their compute type; an index out of range adds nothing.
  virtual void scatter_add(const IndexJob& job) = 0;
  // The first of these indices that is outside [0, size).
  virtual std::optional<int64_t> find_out_of_range(const Tensor& indices, int64_t size) = 0;

  // Copies to the host, once the jobs so far are done.
  virtual void read(const void* from, int64_t bytes, void* to) = 0;
  // Copies within the device, or clears if `from` is null.
  virtual void fill(void* to, const void* from, int64_t bytes) = 0;

  // Compiled nests: what to compile them for, and how to load, cut and run them. Code stays loaded.
  using Symbols = std::function<const void*(const std::string& name)>;
  virtual std::string target() const = 0;
  virtual Symbols load(const std::string& path) = 0;
  virtual NestCut cut(const NestSize& size) const = 0;
  virtual ScatterCopies scatter_copies(const Frame& frame, const Tensor& result) const = 0;
  virtual void run_nest(const void* code, Frame& frame, const NestSize& size) = 0;
  virtual void run_strips(const StripsJob&, const Lengths&, Frame&) {
    throw std::logic_error("only code for the CPU runs in strips");
  }
  virtual void contract(const ContractionJob&) {
    throw std::logic_error("only code for the CPU leaves a contraction to its engine");
  }
  virtual void sort(const SortJob& job) = 0;
  virtual void draw(const DrawJob& job) = 0;
  virtual void factor(const FactorJob& job) = 0;
  virtual void solve(const SolveJob& job) = 0;
  // Between the steps of a loop. It throws Interrupted if they must stop.
  virtual void poll() {}
  // How many steps of a `while` it would rather take in vain than wait to learn of its end.
  virtual int64_t most_unread_steps() const { return 1; }
  // The name of the code for a user's CUDA kernel that suits a block of so many threads.
  virtual std::string entry_for(int64_t /*threads*/) const { return "kernel"; }
  // Runs a grid that is not empty, and waits to learn how it went.
  virtual ThreadError run_grid(const void* code, const LaunchJob& job) = 0;

  // True only if all these values, of a compute type, are within the bounds. A device that would
  // have to wait to find out says no, and its caller takes the careful way.
  virtual bool surely_within(const Tensor&, double /*low*/, double /*high*/) const { return false; }

  // Whether it did the job in one go. If not, its caller takes several steps.
  virtual bool try_softmax(const SoftmaxJob&) { return false; }

  // Whether products, networks and scatters take 16-bit tensors as they lie.
  virtual bool takes_halves() const { return false; }

  // Whether a run of jobs is faster when issued for one cache-sized tile after another.
  virtual bool prefers_tiles() const { return false; }
  // Runs the tasks in any order or at once. Each issues its jobs to the device that it is given.
  virtual void run_tasks(int64_t count, const std::function<void(Device&, int64_t)>& task) {
    for (int64_t i = 0; i < count; ++i) task(*this, i);
  }
};

// The two passes of a reduction whose length was cut into segments: `partial` has the shape
// [outer, segments, inner], and this is the job that finishes it.
ReduceJob second_pass(const ReduceJob& first, const void* partial, int64_t segments);

// Calls visit(T{}) with the C++ type of float32 or float64.
template <class Visit>
void with_compute_type(DType dtype, const Visit& visit) {
  dtype == DType::kFloat64 ? visit(double{}) : visit(float{});
}

// Calls visit(T{}) with the C++ type of int32 or int64.
template <class Visit>
void with_index_type(DType dtype, const Visit& visit) {
  dtype == DType::kInt64 ? visit(int64_t{}) : visit(int32_t{});
}

// Calls visit(T{}) with an unsigned type as wide as this floating-point type.
template <class Visit>
void with_storage_type(DType dtype, const Visit& visit) {
  size_of(dtype) == 8   ? visit(uint64_t{})
  : size_of(dtype) == 4 ? visit(uint32_t{})
                        : visit(uint16_t{});
}

}  // namespace gs
