#include "cpu/winograd.h"

#include <optional>

#include "cpu/panels.h"

namespace gs::cpu {
namespace {

// With fewer channels on a side, the maps cost more than they spare.
constexpr int64_t kLeastChannels = 32;
// A block takes so many bytes of channels at a time, and its tiles fill so much of the last cache.
constexpr int64_t kRowBytes = 512, kImageBytes = 4 << 20;
constexpr int64_t kLeastTiles = 11 * kTileRows, kMostTiles = 33 * kTileRows;
constexpr int kPoints = 16;

// An axis, and the stride of each tensor along it.
struct Axis {
  int64_t length = 1, image = 0, filter = 0, output = 0;
};

// output[item, y, x, target] goes with image[item, y + i, x + j, source] filter[i, j, source,
// target]. The image is a factor, and either of the others is the result.
struct Convolution {
  Axis item, y, x, i, j, source, target;
  bool gives_filter, is_image_left;

  int64_t tiles_down() const { return ceil_div(y.length, 2); }
  int64_t tiles_across() const { return ceil_div(x.length, 2); }

  // With the image on the left.
  ContractedAxes axes() const {
    ContractedAxes found;
    for (const auto [length, image, filter, output] : {item, y, i, x, j, source, target}) {
      found.push_back(
          {length, gives_filter ? filter : output, image, gives_filter ? output : filter});
    }
    return found;
  }
};

std::optional<Convolution> as_convolution(const ContractedAxes& axes, bool gives_filter,
                                          bool is_image_left) {
  std::vector<Axis> places, taps, targets;
  for (const auto [length, result, left, right] : axes) {
    const int64_t other = is_image_left ? right : left;
    const Axis axis{length, is_image_left ? left : right, gives_filter ? result : other,
                    gives_filter ? other : result};
    if (length == 1) continue;
    if (length == 0 || !axis.image + !axis.filter + !axis.output != 1) return std::nullopt;
    (!axis.filter ? places : !axis.output ? taps : targets).push_back(axis);
  }
  for (auto* group : {&places, &taps})
    std::sort(group->begin(), group->end(), [](Axis a, Axis b) { return a.image < b.image; });
  if (places.size() == 2) places.emplace_back();
  if (places.size() != 3 || taps.size() != 3 || targets.size() != 1) return std::nullopt;

  const Convolution c{places[2], places[1],  places[0],    taps[2],      taps[1],
                      taps[0],   targets[0], gives_filter, is_image_left};
  const auto slides = [](Axis tap, Axis place) {
    return tap.length == 3 && tap.image == place.image;
  };
  const bool are_channels_last = c.source.image == 1 && c.target.output == 1 &&
                                 (c.target.filter == 1 || (c.source.filter == 1 && !gives_filter));
  if (!slides(c.i, c.y) || !slides(c.j, c.x) || !are_channels_last) return std::nullopt;
  return c;
}

// The batch has no say, so that an image gets the same bits in any.
bool gains(const Convolution& c) {
  const bool are_tiles_full = 3 * c.tiles_down() * c.tiles_across() <= c.y.length * c.x.length;
  return are_tiles_full && std::min(c.source.length, c.target.length) >= kLeastChannels;
}

struct Range {
  int64_t first, count;
};

// Cuts a length into nearly equal parts of whole units.
struct Parts {
  Parts(int64_t length, int64_t unit, int64_t most)
      : length(length),
        unit(unit),
        units(ceil_div(length, unit)),
        count(ceil_div(units, most / unit)) {}

  Range operator[](int64_t i) const {
    const int64_t first = units * i / count * unit;
    return {first, std::min(units * (i + 1) / count * unit, length) - first};
  }

  int64_t longest() const { return ceil_div(units, count) * unit; }

  int64_t length, unit, units, count;
};

// A matrix for each point.
template <class T>
struct Points {
  Points(int64_t rows, int64_t pitch) : pitch(pitch), matrix(rows * pitch + 64 / sizeof(T)) {}

  int64_t size() const { return kPoints * matrix; }

  template <class Element>
  Squares<Element> squares(Element* first, int64_t row = 0) const {
    return {first + row * pitch, 4 * matrix, matrix, pitch, 4, 4};
  }

  // A line between two matrices keeps them in different sets of the cache.
  int64_t pitch, matrix;
};

std::vector<int64_t> multiples(int64_t count, int64_t of) {
  std::vector<int64_t> found(count);
  for (int64_t i = 0; i < count; ++i) found[i] = i * of;
  return found;
}

// Neighbouring tiles of one row, of which the first has this number in its block.
struct TileRun {
  int64_t number, count, item, y, x;
  // Of outputs. An odd image cuts its last tiles short.
  int64_t height, width;
};

template <class T>
class WinogradContractor final : public Contractor<T> {
 public:
  WinogradContractor(const Kernels<T>& kernels, const Convolution& c)
      : kernels_(kernels),
        c_(c),
        sources_(c.source.length, kernels.lanes, kRowBytes / sizeof(T)),
        targets_(c.target.length, kernels.lanes, kRowBytes / sizeof(T) / (c.gives_filter ? 1 : 2)),
        tiles_(c.item.length * c.tiles_down() * c.tiles_across(), kTileRows, tiles_of_a_block(c)),
        // Rows of an odd number of vectors spread over all sets of the cache.
        image_(tiles_.longest(), sources_.longest() | kernels.lanes),
        output_(tiles_.longest(), targets_.longest()),
        filter_(sources_.longest(), targets_.longest()),
        groups_(std::clamp<int64_t>(kEnoughBlocks / bands().count, 1, targets_.count)),
        channels_(multiples(sources_.longest(), 1)),
        image_rows_(multiples(tiles_.longest(), image_.pitch)),
        result_rows_(multiples(bands().longest(), targets_.longest())) {}

  int64_t blocks() const override { return bands().count * groups_; }
  int64_t products_of_a_block() const override {
    return kPoints * tiles_.length * sources_.length * targets_.length / blocks();
  }

  void run(int64_t begin, int64_t end, T* result, const T* left, const T* right,
           bool adds) const override {
    const int64_t images = image_.size() * (c_.gives_filter ? 1 : sources_.count);
    const auto memory =
        allocate_aligned((images + output_.size() + 2 * filter_.size()) * sizeof(T));
    if (!c_.is_image_left) std::swap(left, right);
    Call call{result, left, right, adds, static_cast<T*>(memory.get())};
    call.of_output = call.of_image + images;
    call.of_filter = call.of_output + output_.size();
    call.spare = call.of_filter + filter_.size();
    for (int64_t block = begin; block < end; ++block) {
      const Range band = bands()[block / groups_];
      const int64_t group = block % groups_;
      if (!c_.gives_filter && (block == begin || group == 0)) map_image(call, band);
      for (int64_t part = targets_.count * group / groups_;
           part < targets_.count * (group + 1) / groups_; ++part) {
        c_.gives_filter ? sum_filters(call, band, targets_[part]) : convolve(call, band, part);
      }
    }
  }

 private:
  using Mapping = SquareMapping<T>;

  struct Call {
    T* result;
    const T *image, *other;
    bool adds;
    // The points of each tensor, and room for those of one more filter.
    T *of_image, *of_output = nullptr, *of_filter = nullptr, *spare = nullptr;
  };

  static int64_t tiles_of_a_block(const Convolution& c) {
    const int64_t fitting = kImageBytes / (kPoints * sizeof(T) * c.source.length);
    return std::clamp(fitting, kLeastTiles, kMostTiles);
  }

  // The rows of the result's points.
  const Parts& bands() const { return c_.gives_filter ? sources_ : tiles_; }

  // The squares of a run in the image, which has a margin, or else in the output.
  template <class Element>
  Squares<Element> squares_of(Element* tensor, int64_t Axis::* stride, const TileRun& run) const {
    const int margin = stride == &Axis::image ? 2 : 0;
    return {tensor + offset_of(run, stride),
            c_.y.*stride,
            c_.x.*stride,
            2 * c_.x.*stride,
            int(run.height) + margin,
            2 - int(run.width % 2) + margin};
  }

  int64_t offset_of(const TileRun& run, int64_t Axis::* stride) const {
    return run.item * c_.item.*stride + run.y * c_.y.*stride + run.x * c_.x.*stride;
  }

  template <class Visit>
  void for_runs(Range tiles, const Visit& visit) const {
    const int64_t across = c_.tiles_across(), down = c_.tiles_down();
    for (int64_t number = 0, count; number < tiles.count; number += count) {
      const int64_t row = (tiles.first + number) / across, column = (tiles.first + number) % across;
      const int64_t y = row % down * 2, x = column * 2;
      count = std::min(tiles.count - number, across - column);
      visit(TileRun{number, count, row / down, y, x, std::min<int64_t>(2, c_.y.length - y),
                    std::min(2 * count, c_.x.length - x)});
    }
  }

  void map_tiles(WinogradMap map, const T* tensor, Range tiles, Range channels, T* points) const {
    const auto stride = map == kFromImage ? &Axis::image : &Axis::output;
    const Points<T>& layout = map == kFromImage ? image_ : output_;
    for_runs(tiles, [&](const TileRun& run) {
      kernels_.map_squares[map]({squares_of(tensor + channels.first, stride, run),
                                 layout.squares(points, run.number), run.count, channels.count});
    });
  }

  // For all channels, since each part of the targets meets them again.
  void map_image(const Call& call, Range tiles) const {
    for (int64_t level = 0; level < sources_.count; ++level)
      map_tiles(kFromImage, call.image, tiles, sources_[level],
                call.of_image + level * image_.size());
  }

  const T* tap_of(const T* filter, int tap, Range sources, Range targets) const {
    return filter + tap / 3 * c_.i.filter + tap % 3 * c_.j.filter +
           sources.first * c_.source.filter + targets.first * c_.target.filter;
  }

  // One for the gradient of an image is first transposed, into `spare`. It fails on a weight of 0,
  // since no trace of the pixels that a mask hides may come through.
  bool map_filters(const T* filter, Range sources, Range targets, T* points, T* spare) const {
    Squares<const T> from{
        tap_of(filter, 0, sources, targets), c_.i.filter, c_.j.filter, c_.source.filter, 3, 3};
    if (c_.target.filter != 1) {
      const int64_t width = round_up(targets.count, kernels_.lanes);
      for (int tap = 0; tap < 9; ++tap) {
        kernels_.pack_panel(tap_of(filter, tap, sources, targets), sources.count, 1, targets.count,
                            c_.target.filter, width, spare + tap * filter_.matrix);
      }
      from = {spare, 3 * filter_.matrix, filter_.matrix, width, 3, 3};
    }
    return kernels_.map_squares[kFromFilter](
        {from, filter_.squares(points), sources.count, targets.count});
  }

  Patch patch_of(const T* filter, int tap, Range sources, Range targets) const {
    constexpr int64_t kSize = sizeof(T);
    const auto first = reinterpret_cast<uintptr_t>(tap_of(filter, tap, sources, targets));
    if (c_.target.filter == 1)
      return {first, sources.count, targets.count * kSize, c_.source.filter * kSize};
    return {first, targets.count, sources.count * kSize, c_.target.filter * kSize};
  }

  // At each point. `next` tells what to fetch meanwhile.
  template <class Next>
  void multiply(const Call& call, const T* image, int64_t rows, int64_t depth, int64_t columns,
                bool adds, const Next& next) const {
    const auto of_output = [&](int point) { return call.of_output + point * output_.matrix; };
    const auto of_filter = [&](int point) { return call.of_filter + point * filter_.matrix; };
    ListedTiles<T> tiles;
    tiles.rows = rows, tiles.depth = depth, tiles.adds = adds;
    tiles.a_rows = (c_.gives_filter ? channels_ : image_rows_).data();
    tiles.a_steps = (c_.gives_filter ? image_rows_ : channels_).data();
    tiles.b_stride = filter_.pitch, tiles.c_rows = result_rows_.data();
    for (int point = 0; point < kPoints; ++point) {
      tiles.a = image + point * image_.matrix, tiles.next = next(point);
      for_panels(kernels_, columns, [&](int64_t first, int64_t count, int64_t vectors) {
        tiles.b = (c_.gives_filter ? of_output(point) : of_filter(point)) + first;
        tiles.c = (c_.gives_filter ? of_filter(point) : of_output(point)) + first;
        tiles.last_lanes = count - (vectors - 1) * kernels_.lanes;
        kernels_.listed_tiles[false][vectors - 1](tiles);
        tiles.next = {};
      });
    }
  }

  void convolve(const Call& call, Range tiles, int64_t part) const {
    const Range targets = targets_[part];
    for (int64_t level = 0; level < sources_.count; ++level) {
      const Range sources = sources_[level];
      if (call.adds || !map_filters(call.other, sources, targets, call.of_filter, call.spare))
        return convolve_directly(call, tiles, targets);
      const int64_t after = (level + 1) % sources_.count;
      const Range next_targets = targets_[(part + !after) % targets_.count];
      multiply(call, call.of_image + level * image_.size(), tiles.count, sources.count,
               targets.count, level > 0, [&](int tap) {
                 return tap < 9 ? patch_of(call.other, tap, sources_[after], next_targets)
                                : Patch{};
               });
    }
    const auto map_back = [&](typename Mapping::Mode mode) {
      bool are_finite = true;
      for_runs(tiles, [&](const TileRun& run) {
        are_finite &= kernels_.map_squares[kToOutput](
            {output_.template squares<const T>(call.of_output, run.number),
             squares_of(call.result + targets.first, &Axis::output, run), run.count, targets.count,
             mode});
      });
      return are_finite;
    };
    if (map_back(Mapping::kWrites)) return;
    // The outputs beside one that is not finite keep their bits.
    convolve_directly(call, tiles, targets);
    map_back(Mapping::kWritesFinite);
  }

  // Runs that lie one below another go together.
  void convolve_directly(const Call& call, Range tiles, Range targets) const {
    std::vector<TileRun> boxes;
    for_runs(tiles, [&](const TileRun& run) {
      const bool goes_on = !boxes.empty() && boxes.back().item == run.item &&
                           boxes.back().x == run.x && boxes.back().width == run.width;
      goes_on ? void(boxes.back().height += run.height) : boxes.push_back(run);
    });
    for (const TileRun& run : boxes) {
      Convolution box = c_;
      box.item.length = 1, box.y.length = run.height, box.x.length = run.width;
      box.target.length = targets.count;
      sum_directly(box, call.result + offset_of(run, &Axis::output) + targets.first,
                   call.image + offset_of(run, &Axis::image),
                   call.other + targets.first * c_.target.filter, call.adds);
    }
  }

  void sum_filters(const Call& call, Range sources, Range targets) const {
    for (int64_t level = 0; level < tiles_.count; ++level) {
      const Range tiles = tiles_[level];
      map_tiles(kFromImage, call.image, tiles, sources, call.of_image);
      map_tiles(kFromOutput, call.other, tiles, targets, call.of_output);
      multiply(call, call.of_image, sources.count, tiles.count, targets.count, level > 0,
               [](int) { return Patch{}; });
    }
    T* const filter = call.result + sources.first * c_.source.filter + targets.first;
    const auto map_back = [&](Squares<T> to, bool adds) {
      return kernels_.map_squares[kToFilter]({filter_.template squares<const T>(call.of_filter), to,
                                              sources.count, targets.count,
                                              adds ? Mapping::kAdds : Mapping::kWrites});
    };
    // A total must not take terms before they are known to be finite.
    const Squares<T> to{filter, c_.i.filter, c_.j.filter, c_.source.filter, 3, 3};
    if (map_back(call.adds ? filter_.squares(call.spare) : to, false)) {
      if (call.adds) map_back(to, true);
      return;
    }
    Convolution box = c_;
    box.source.length = sources.count, box.target.length = targets.count;
    sum_directly(box, filter, call.image + sources.first, call.other + targets.first, call.adds);
  }

  void sum_directly(const Convolution& box, T* result, const T* image, const T* other,
                    bool adds) const {
    const DirectContractor<T> direct(kernels_, box.axes());
    direct.run(0, direct.blocks(), result, image, other, adds);
  }

  const Kernels<T>& kernels_;
  const Convolution c_;
  const Parts sources_, targets_, tiles_;
  const Points<T> image_, output_, filter_;
  // The parts of the targets form so many blocks in each band.
  const int64_t groups_;
  // Offsets in a point's matrix.
  const std::vector<int64_t> channels_, image_rows_, result_rows_;
};

}  // namespace

template <class T>
std::unique_ptr<Contractor<T>> winograd_contractor(const Kernels<T>& kernels,
                                                   const ContractedAxes& axes) {
  if (axes.size() < 6) return nullptr;
  for (const bool gives_filter : {false, true}) {
    for (const bool is_image_left : {true, false}) {
      if (const auto c = as_convolution(axes, gives_filter, is_image_left); c && gains(*c))
        return std::make_unique<WinogradContractor<T>>(kernels, *c);
    }
  }
  return nullptr;
}

template std::unique_ptr<Contractor<float>> winograd_contractor(const Kernels<float>&,
                                                                const ContractedAxes&);
template std::unique_ptr<Contractor<double>> winograd_contractor(const Kernels<double>&,
                                                                 const ContractedAxes&);

}  // namespace gs::cpu
