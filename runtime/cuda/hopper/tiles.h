// Which tiles of a grouped product each block of threads computes. Nothing here needs nvcc.
#pragma once

#include "runtime/base/matrix.h"

namespace moiety::cuda::hopper {

inline constexpr int kTileM = 128;
inline constexpr int kTileN = 256;
inline constexpr int kTileK = 64;
inline constexpr int kClusterSize = 2;

MOIETY_SHARED int clamped(int value, int most) {
  return value < 0 ? 0 : value < most ? value : most;
}

// The groups' rows are the m of the products, or else their k.
struct Groups {
  const int32_t* starts;
  int count;
  int first_row, block_rows;
  int m;  // 0 if the rows are
  int n_tiles;
};

inline Groups groups_of(const Gemm& whole, const int32_t* starts, int count, int64_t first_row) {
  const bool sums_rows = whole.a.transposed;
  return {starts,
          count,
          static_cast<int>(first_row),
          static_cast<int>(sums_rows ? whole.k : whole.m),
          sums_rows ? static_cast<int>(whole.m) : 0,
          static_cast<int>(divide_up(whole.n, kTileN))};
}

// Each stays for the whole launch.
inline int blocks_on(int multiprocessors) {
  return static_cast<int>(larger(1, multiprocessors / kClusterSize) * kClusterSize);
}

struct Tile {
  int group;
  int first_row, rows;  // the group's, within the block
  int m, n;             // counted in tiles
  int height;           // its part of the product's m; 0 if the block only keeps step
  bool multicast;       // whether both blocks of the cluster have the same n
};

// A cluster takes two tiles at a time, one above the other, so that it loads their B once. A
// group's odd last row of tiles is taken side by side, which spares padding the group to 256 rows.
class TileWalk {
 public:
  // Tiles go down bands of this many pairs, so that those in flight share their operands in L2.
  static constexpr int kBand = 8;

  MOIETY_SHARED TileWalk(int block, int blocks)
      : index_(block / kClusterSize), step_(blocks / kClusterSize), rank_(block % kClusterSize) {}

  // False if there are no more. `tile` must be that of the previous call.
  MOIETY_SHARED bool next(const Groups& groups, Tile& tile) {
    while (index_ >= pairs_) {
      index_ -= pairs_;
      if (++group_ >= groups.count) return false;
      tile.group = group_;
      tile.first_row = clamped(groups.starts[group_] - groups.first_row, groups.block_rows);
      tile.rows =
          clamped(groups.starts[group_ + 1] - groups.first_row, groups.block_rows) - tile.first_row;
      const int m_tiles = (m_of(groups, tile) + kTileM - 1) / kTileM;
      pairs_ = m_tiles / 2 * groups.n_tiles + m_tiles % 2 * ((groups.n_tiles + 1) / 2);
    }
    const int m = m_of(groups, tile);
    const int stacked = (m + kTileM - 1) / kTileM / 2;
    tile.multicast = index_ < stacked * groups.n_tiles;
    if (tile.multicast) {
      const int above = index_ / (kBand * groups.n_tiles) * kBand;
      const int in_band = index_ - above * groups.n_tiles;
      const int band = clamped(stacked - above, kBand);
      tile.m = 2 * (above + in_band % band) + rank_;
      tile.n = in_band / band;
    } else {
      tile.m = 2 * stacked;
      tile.n = 2 * (index_ - stacked * groups.n_tiles) + rank_;
    }
    tile.height = tile.n < groups.n_tiles ? clamped(m - tile.m * kTileM, kTileM) : 0;
    index_ += step_;
    return true;
  }

 private:
  static MOIETY_SHARED int m_of(const Groups& groups, const Tile& tile) {
    return groups.m == 0 || tile.rows == 0 ? tile.rows : groups.m;
  }

  int index_;  // of the next pair, from the start of this group
  int step_;
  int rank_;
  int group_ = -1;
  int pairs_ = 0;  // in this group
};

}  // namespace moiety::cuda::hopper
