// Which tiles a block multiplies, and which part of K. Part of matmul.cu.

struct Tile {
  int token, end;       // its first token, and one past the last that exists
  int row;              // its first row of weight blocks
  int expert_row;       // the rows of all the experts before its own
  int k_start = 0;
  int groups = GROUPS;  // fewer in a piece of a tile
};

// It counts a cluster's tiles as one.
struct TileScheduler {
  const Arguments& a;
  int share, stack, split, k_first, k_count, m_tiles, n_tiles;
  int index = blockIdx.x / CLUSTER;
  uint2 entry;  // with GROUPED, the table's for `index`, asked for a tile ahead

  DEVICE TileScheduler(const Arguments& a) : a(a) {
    share = blockIdx.x % SHARE, stack = blockIdx.x % STACK, split = blockIdx.x % SPLIT;
    k_first = a.k_blocks * split / SPLIT, k_count = a.k_blocks * (split + 1) / SPLIT - k_first;
    m_tiles = GROUPED ? load_fresh_pair(a.table).x : a.m_tiles, n_tiles = (a.n - 1) / (64 * GROUPS * SHARE) + 1;
    look_up();
  }
  DEVICE bool any() const { return uncut() < m_tiles * n_tiles; }
  DEVICE bool more() const { return PERSISTENT && any(); }

  DEVICE Tile take() {
    const uint2 at = place();
    const int row = (at.y * SHARE + share) * GROUPS;
    Tile tile = {int(at.x * STACK + stack) * TOKENS, a.m, row, 0};
    if (GROUPED) tile = {int(entry.x), int(entry.x + (entry.y >> 16)), row, int(entry.y & 0xFFFF) * (a.n / 64)};
    if (SPLIT == 1 && !GROUPED && a.phases > 1) tile.k_start = at.y % a.phases * k_count / a.phases;
    if (is_piece()) tile.groups = GROUPS / a.pieces, tile.row += u32(index - a.whole) % a.pieces * tile.groups;
    if (PERSISTENT) index += gridDim.x / CLUSTER, look_up();
    return tile;
  }

 private:
  DEVICE bool is_piece() const { return CUTS && index >= a.whole; }
  DEVICE int uncut() const { return is_piece() ? a.whole + u32(index - a.whole) / a.pieces : index; }

  // Along the tokens, and along the channels.
  DEVICE uint2 place() const {
    const u32 tile = uncut();
    if (GROUPED && !SLOTS) return {tile / n_tiles, tile % n_tiles};  // no wait for the count of tiles
    if (m_tiles == 1) return {0, tile};
    const u32 first = tile / (a.band * n_tiles) * a.band, within = tile - first * n_tiles;
    const u32 height = max(1, min(a.band, m_tiles - int(first)));
    return {first + within % height, within / height};
  }
  DEVICE void look_up() {
    if (GROUPED) entry = load_fresh_pair(a.table + 1 + min(place().x, u32(a.m_tiles - 1)));
  }
};
