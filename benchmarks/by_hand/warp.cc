// examples/warp.cu, for kBatch images of kSide x kSide x 3, sampled at as many points.
//
// A thread takes whole images, so it adds to their gradients in place. The channels of a pixel lie
// along the lanes, and a point well inside its image needs one test for all twelve of its reads.
#include "common.h"

namespace gs::GS_TARGET {

constexpr int kPixels = kSide * kSide;
// Its last lane is the next pixel's, or 0.
using Colour = Register<T, 4>::Type;

GS_INLINE Colour read_exactly(const T* from) { return Colour{from[0], from[1], from[2], 0}; }

// `corners` are the upper left, upper right, lower left and lower right. It leaves their gradients.
GS_INLINE Colour blend(Colour (&corners)[4], T across, T down, Colour d, T* dpoint) {
  const Colour top = corners[1] - corners[0], bottom = corners[3] - corners[2];
  const Colour upper = corners[0] + across * top, lower = corners[2] + across * bottom;
  const Colour dlower = down * d, dupper = d - dlower;
  const Colour dx = dupper * top + dlower * bottom, dy = d * (lower - upper);
  dpoint[0] = dx[0] + dx[1] + dx[2], dpoint[1] = dy[0] + dy[1] + dy[2];
  corners[1] = across * dupper, corners[0] = dupper - corners[1];
  corners[3] = across * dlower, corners[2] = dlower - corners[3];
  return upper + down * (lower - upper);
}

// The sums have four lanes a pixel. With three, each would wait for the store that overlaps it.
GS_INLINE Colour sample(const T* image, T x, T y, Colour d, Colour* sums, T* dpoint) {
  Colour corners[4];
  if (x >= 0 && x < kSide - 2 && y >= 0 && y < kSide - 1) {
    const int left = x, top = y;
    const auto place = [&](int i) { return (top + i / 2) * kSide + left + i % 2; };
    GS_EACH(i, 4) corners[i] = read_register<Colour>(image + 3 * place(i));
    const Colour colour = blend(corners, x - left, y - top, d, dpoint);
    GS_EACH(i, 4) sums[place(i)] += corners[i];
    return colour;
  }
  if (!(x >= -1 && x < kSide && y >= -1 && y < kSide)) return dpoint[0] = dpoint[1] = 0, Colour{};
  const int left = __builtin_floor(x), top = __builtin_floor(y);
  int places[4];
  GS_EACH(i, 4) {
    const unsigned column = left + i % 2, row = top + i / 2;
    places[i] = column < kSide && row < kSide ? row * kSide + column : -1;
    corners[i] = places[i] < 0 ? Colour{} : read_exactly(image + 3 * places[i]);
  }
  const Colour colour = blend(corners, x - left, y - top, d, dpoint);
  GS_EACH(i, 4) if (places[i] >= 0) sums[places[i]] += corners[i];
  return colour;
}

// Only the last pixel of an image has no neighbour to overwrite its fourth lane.
GS_INLINE void write(Colour colour, T* image, int pixel) {
  if (pixel + 1 < kPixels) return write_register(colour, image + 3 * pixel);
  GS_EACH(c, 3) image[3 * pixel + c] = colour[c];
}

GS_LOOP(const T* const* inputs, T* const* outputs) {
#pragma omp parallel
  {
    std::vector<Colour> sums(kPixels);
#pragma omp for schedule(dynamic)
    for (int first = 0; first < kBatch * kPixels; first += kPixels) {
      const T *upstream = inputs[0] + 3 * first, *image = inputs[1] + 3 * first;
      const T* points = inputs[2] + 2 * first;
      T *out = outputs[0] + 3 * first, *dimage = outputs[1] + 3 * first;
      T* dpoints = outputs[2] + 2 * first;
      for (int i = 0; i < kPixels; ++i) {
        const T* at = upstream + 3 * i;
        const Colour d = i + 1 < kPixels ? read_register<Colour>(at) : read_exactly(at);
        write(sample(image, points[2 * i], points[2 * i + 1], d, sums.data(), dpoints + 2 * i), out,
              i);
      }
      for (int i = 0; i < kPixels; ++i) write(sums[i], dimage, i), sums[i] = Colour{};
    }
  }
}

}  // namespace gs::GS_TARGET
