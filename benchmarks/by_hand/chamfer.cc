// The Chamfer distance between kBatch pairs of clouds of kPoints in space, with the nearest
// indices.
//
// One pass over the pairs keeps, for each point, its least distance and the run of kRun points that
// gave it. Only that run is then searched. There is no care for NaN, and a tie may go either way.
#include "common.h"

namespace gs::GS_TARGET {

// The lanes of a block of rows each go down a run of their own.
constexpr int kRun = 32, kBlock = kRun * kWidth, kColumns = 2;
static_assert(kPoints % kBlock == 0);

using Cloud = Matrix<3, kPoints>;

GS_INLINE V squared_distance(V x, V y, V z, V a, V b, V c) {
  return fma(z - c, z - c, fma(y - b, y - b, (x - a) * (x - a)));
}

// Distances are in the order of their bits, and integers leave the multipliers' ports free.
constexpr auto least = [](V a, V b) {
  if constexpr (sizeof(T) == 8) return at_most(a, b);
  const auto first = a.bits(), second = b.bits();
  return V::from_bits(first < second ? first : second);
};

struct Best {
  V distance = GS_INFINITY, start = 0;

  GS_INLINE void offer(V found, V run) {
    start = select(found < distance, run, start), distance = least(distance, found);
  }
};

struct Search {
  Cloud x, y;
  // A row has a lane of one of these, and a column has all lanes of one.
  Best rows[kPoints / kWidth], columns[kPoints];

  void meet(int top) {
    V block[kRun][3], starts;
    for (int lane = 0; lane < kWidth; ++lane) {
      starts.lanes[lane] = top + lane * kRun;
      for (int i = 0; i < kRun; ++i)
        GS_EACH(k, 3) block[i][k].lanes[lane] = x[k][top + lane * kRun + i];
    }
    for (int left = 0; left < kPoints; left += kRun) {
      V of_row[kRun];
      std::fill_n(of_row, kRun, V(GS_INFINITY));
      for (int j = left; j < left + kRun; j += kColumns) {
        V point[kColumns][3], of_column[kColumns];
        GS_EACH(c, kColumns) {
          GS_EACH(k, 3) point[c][k] = y[k][j + c];
          of_column[c] = GS_INFINITY;
        }
#pragma GCC unroll 4
        for (int i = 0; i < kRun; ++i) {
          V nearest = of_row[i];
          GS_EACH(c, kColumns) {
            const V d = squared_distance(block[i][0], block[i][1], block[i][2], point[c][0],
                                         point[c][1], point[c][2]);
            nearest = least(nearest, d), of_column[c] = least(of_column[c], d);
          }
          of_row[i] = nearest;
        }
        GS_EACH(c, kColumns) columns[j + c].offer(of_column[c], starts);
      }
      for (int i = 0; i < kRun; ++i) rows[top / kWidth + i].offer(of_row[i], T(left));
    }
  }
};

// Finds the neighbour of a point in a run of the others, and adds the gradients of their distance.
GS_INLINE int pull(Cloud& own, int i, Cloud& others, int start, T distance, T scale, T* down,
                   T* dothers) {
  uint32_t matches = 0;
  GS_EACH(v, kRun / kWidth) {
    const int j = start + v * kWidth;
    const V d = squared_distance(own[0][i], own[1][i], own[2][i], others.at(0, j), others.at(1, j),
                                 others.at(2, j));
    matches |= lane_bits(d == distance) << v * kWidth;
  }
  const int j = start + __builtin_ctz(matches);
  GS_EACH(k, 3) {
    const T force = scale * (own[k][i] - others[k][j]);
    down[3 * i + k] += force, dothers[3 * j + k] -= force;
  }
  return j;
}

GS_LOOP(const T* const* inputs, void* const* outputs) {
#pragma omp parallel for schedule(dynamic)
  for (int item = 0; item < kBatch; ++item) {
    const int first = item * kPoints;
    const T *x = inputs[1] + 3 * first, *y = inputs[2] + 3 * first;
    int64_t* forth = static_cast<int64_t*>(outputs[1]) + first;
    int64_t* back = static_cast<int64_t*>(outputs[2]) + first;
    T *dx = static_cast<T*>(outputs[3]) + 3 * first, *dy = static_cast<T*>(outputs[4]) + 3 * first;
    std::fill_n(dx, 3 * kPoints, 0), std::fill_n(dy, 3 * kPoints, 0);

    Search search;
    for (int i = 0; i < kPoints; ++i)
      GS_EACH(k, 3) search.x[k][i] = x[3 * i + k], search.y[k][i] = y[3 * i + k];
    for (int top = 0; top < kPoints; top += kBlock) search.meet(top);

    const T scale = 2 * inputs[0][item] / kPoints;
    double total = 0;
    for (int i = 0; i < kPoints; ++i) {
      const Best& row = search.rows[i / kBlock * kRun + i % kRun];
      const int lane = i % kBlock / kRun;
      total += row.distance.lanes[lane];
      forth[i] = pull(search.x, i, search.y, row.start.lanes[lane], row.distance.lanes[lane], scale,
                      dx, dy);
    }
    for (int j = 0; j < kPoints; ++j) {
      const Best& column = search.columns[j];
      const V distance = fold_lanes(column.distance, least);
      const int lane = __builtin_ctz(lane_bits(column.distance == distance));
      total += distance.lanes[0];
      back[j] =
          pull(search.y, j, search.x, column.start.lanes[lane], distance.lanes[0], scale, dy, dx);
    }
    static_cast<T*>(outputs[0])[item] = total / kPoints;
  }
}

}  // namespace gs::GS_TARGET
