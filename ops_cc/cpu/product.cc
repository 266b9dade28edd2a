// The matrix product. A task owns a block of c. For each stretch of the depth it packs its columns
// of b into panels, which stay in L2, and sweeps them with strips of a, which stay in L1.
//
// The order of each element's sum depends on the shape alone, so the blocks are free to follow the
// number of threads.
#include "cpu/panels.h"

namespace gs::cpu {
namespace {

constexpr int64_t kMaxDepth = 256;
constexpr int64_t kPackedBytes = 256 * 1024, kSmallBytes = 16 * 1024;
// Strips of a that are packed, and whose results are activated, together.
constexpr int64_t kBandRows = 8 * kTileRows;

template <class T>
struct Workspace {
  T b[kPackedBytes / sizeof(T)];
  T a[kBandRows * kMaxDepth];

  static Workspace& of_this_thread() {
    thread_local const std::shared_ptr<void> memory = allocate_aligned(sizeof(Workspace));
    return *static_cast<Workspace*>(memory.get());
  }
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Equal parts of [0, extent), each a multiple of `unit`.
struct Cut {
  int64_t extent, step;
  Cut(int64_t extent, int64_t parts, int64_t unit)
      : extent(extent), step(round_up(ceil_div(extent, parts), unit)) {}
  int64_t count() const { return ceil_div(extent, step); }
  Range operator[](int64_t part) const {
    return {part * step, std::min(extent, (part + 1) * step)};
  }
};

template <class T>
class Multiplier {
 public:
  Multiplier(const Kernels<T>& kernels, const ProductJob& job) : kernels_(kernels), job_(job) {}

  // One block of the matrix c[slot], where a slot is a segment of a batch.
  void compute(int64_t slot, Range rows, Range columns) {
    const int64_t batch = slot / job_.segments, begin = slot % job_.segments * job_.segment_depth;
    const int64_t end = std::min(job_.terms * job_.k, begin + job_.segment_depth);
    const int64_t stretch = ceil_div(job_.k, ceil_div(job_.k, kMaxDepth));
    T* const c = static_cast<T*>(job_.c) + slot * job_.m * job_.n;

    for (int64_t at = begin; at < end; at += depth_) {
      const int64_t matrix = batch * job_.terms + at / job_.k, p = at % job_.k;
      depth_ = std::min({stretch, job_.k - p, end - at});
      const T* a = start_of(job_.a, matrix, job_.m * job_.k) + p * job_.a.column_stride;
      const T* b = start_of(job_.b, matrix, job_.k * job_.n) + p * job_.b.row_stride;
      prepare_panels(b, columns, rows.size());
      for (int64_t row = rows.begin; row < rows.end; row += kBandRows) {
        const Range band{row, std::min(rows.end, row + kBandRows)};
        multiply_band(a, band, c, /*first=*/at == begin);
        if (at + depth_ == end && job_.activation != kIdentity) activate(c, band, columns);
      }
    }
  }

 private:
  struct Panel {
    const T* values;
    int64_t stride, column;
    int vectors, last_lanes;
  };

  static const T* start_of(const Matrices& side, int64_t matrix, int64_t size) {
    return static_cast<const T*>(side.data) + side.matrix(matrix) * size;
  }

  // Whether the current stretch of a factor does, if it has this stride along the depth.
  bool lies_in_l1(int64_t stride) const { return depth_ * stride * sizeof(T) <= kSmallBytes; }

  void prepare_panels(const T* b, Range columns, int64_t rows) {
    const int64_t row_stride = job_.b.row_stride, column_stride = job_.b.column_stride;
    T* packed = workspace_.b;
    panel_count_ = 0;
    for_panels(kernels_, columns.size(), [&](int64_t first, int64_t used, int vectors) {
      const int64_t column = columns.begin + first, width = vectors * kernels_.lanes;
      const T* source = b + column * column_stride;
      const int last_lanes = used - (width - kernels_.lanes);
      Panel& panel = panels_[panel_count_++];
      // Packing gains nothing on a panel that is dense already, or that is read only once or twice.
      if (column_stride == 1 &&
          (row_stride == used || rows <= 2 * kTileRows || lies_in_l1(row_stride))) {
        panel = {source, row_stride, column, vectors, last_lanes};
      } else {
        kernels_.pack_panel(source, depth_, row_stride, used, column_stride, width, packed);
        panel = {packed, width, column, vectors, last_lanes};
        packed += depth_ * width;
      }
    });
  }

  void multiply_band(const T* a, Range band, T* c, bool first) {
    const int64_t row_stride = job_.a.row_stride, depth_stride = job_.a.column_stride;
    // A transposed strip touches a cache line for each step. At a stride of whole kilobytes those
    // lines would evict each other.
    const bool packs = row_stride == 1 && depth_stride > 1 && !lies_in_l1(depth_stride) &&
                       (panel_count_ > 2 || depth_stride * sizeof(T) % 1024 == 0);
    const int64_t packed_rows = packs ? band.size() / kTileRows * kTileRows : 0;
    for (int64_t p = 0; p < depth_ && packed_rows > 0; ++p) {
      for (int64_t i = 0; i < packed_rows; i += kTileRows) {
        std::memcpy(workspace_.a + i * depth_ + p * kTileRows,
                    a + p * depth_stride + band.begin + i, kTileRows * sizeof(T));
      }
    }

    Tiles<T> tiles;
    tiles.depth = depth_;
    tiles.a_row_stride = row_stride;
    tiles.c_stride = job_.n;
    tiles.base_stride = first ? 0 : job_.n;
    const T* bias = static_cast<const T*>(job_.bias);
    // Panels that fit in L1 together can each meet the whole band.
    const bool are_small = lies_in_l1(panel_count_ * panels_[0].vectors * kernels_.lanes);
    const int64_t step = are_small && !packs ? kBandRows : kTileRows;
    for (int64_t i = 0; i < band.size(); i += step) {
      const int64_t row = band.begin + i;
      tiles.a = i < packed_rows ? workspace_.a + i * depth_ : a + row * row_stride;
      tiles.a_depth_stride = i < packed_rows ? kTileRows : depth_stride;
      for (int j = 0; j < panel_count_; ++j) {
        const Panel& panel = panels_[j];
        tiles.b = panel.values;
        tiles.b_stride = panel.stride;
        tiles.last_lanes = panel.last_lanes;
        tiles.c = c + row * job_.n + panel.column;
        tiles.base = !first ? tiles.c : bias ? bias + panel.column : nullptr;
        multiply_panel(kernels_, tiles, std::min(step, band.end - row), panel.vectors);
      }
    }
  }

  void activate(const T* c, Range band, Range columns) const {
    const int64_t rows_at_once = columns.size() == job_.n ? band.size() : 1;
    for (int64_t row = band.begin; row < band.end; row += rows_at_once) {
      const T* z = c + row * job_.n + columns.begin;
      T* y = static_cast<T*>(job_.activated) + (z - static_cast<const T*>(job_.c));
      const Stream<T> input{z, false};
      apply(kernels_, job_.activation, &input, y, rows_at_once * columns.size());
    }
  }

  const Kernels<T>& kernels_;
  const ProductJob& job_;
  Workspace<T>& workspace_ = Workspace<T>::of_this_thread();
  int64_t depth_ = 0;
  int panel_count_ = 0;
  Panel panels_[kPackedBytes / kMaxDepth / 32];  // No variant has a tile under 32 bytes wide.
};

}  // namespace

void CpuDevice::multiply(const ProductJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Kernels<T>& kernels = kernels_for<T>(variant_);
    const int64_t slots = job.batches * job.segments;
    const double products =
        static_cast<double>(job.m) * round_up(job.n, kernels.lanes) * job.segment_depth;

    // Columns are cut to fit the workspace. Then the longer side is cut until there are a few
    // blocks for each thread, which evens out their late starts.
    const int64_t panel = kernels.lanes * kernels.tile_vectors;
    const int64_t wanted = crew_.size() == 1 ? 1
                                             : std::min<double>(ceil_div(8 * crew_.size(), slots),
                                                                products / kTaskProducts);
    int64_t row_parts = 1, column_parts = ceil_div(job.n, kPackedBytes / kMaxDepth / sizeof(T));
    while (row_parts * column_parts < wanted) {
      const bool wide = job.n / column_parts > std::max(panel, job.m / row_parts);
      ++(wide ? column_parts : row_parts);
    }
    const Cut rows(job.m, row_parts, kTileRows), columns(job.n, column_parts, panel);

    const int64_t blocks = rows.count() * columns.count();
    for_ranges(slots * blocks, kTaskProducts * blocks / products, [&](int64_t begin, int64_t end) {
      Multiplier<T> multiplier(kernels, job);
      for (int64_t item = begin; item < end; ++item) {
        multiplier.compute(item / blocks, rows[item % blocks / columns.count()],
                           columns[item % columns.count()]);
      }
    });
  });
}

}  // namespace gs::cpu
