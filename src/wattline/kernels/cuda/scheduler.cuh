// Which tiles a block multiplies, and which part of K. Part of matmul.cu.

struct Tile {
  int token, end;  // its first token, and one past the last that exists
  int row;         // its first row of weight blocks
  int expert_row;  // the rows of all the experts before its own
};

struct TileScheduler {
  const Arguments& a;
  int share, split, k_first, k_count, m_tiles, n_tiles;
  int index = blockIdx.x / (SHARE * SPLIT);
  uint2 entry;  // with GROUPED, the table's for `index`, asked for a tile ahead

  DEVICE TileScheduler(const Arguments& a) : a(a) {
    share = blockIdx.x % SHARE, split = blockIdx.x / SHARE % SPLIT;
    k_first = a.k_blocks * split / SPLIT, k_count = a.k_blocks * (split + 1) / SPLIT - k_first;
    m_tiles = GROUPED ? load_fresh_pair(a.table).x : a.m_tiles, n_tiles = (a.n - 1) / (64 * GROUPS * SHARE) + 1;
    look_up();
  }
  DEVICE bool any() const { return index < m_tiles * n_tiles; }
  DEVICE bool more() const { return PERSISTENT && any(); }
  DEVICE int rank(int of_split, int of_share) const { return of_split * SHARE + of_share; }

  DEVICE Tile take() {
    const uint2 at = place();
    const int row = (at.y * SHARE + share) * GROUPS;
    Tile tile = {int(at.x) * TOKENS, a.m, row, 0};
    if (GROUPED) tile = {int(entry.x), int(entry.x + (entry.y >> 16)), row, int(entry.y & 0xFFFF) * (a.n / 64)};
    if (PERSISTENT) index += gridDim.x / SHARE, look_up();
    return tile;
  }

 private:
  // Along the tokens, and along the channels.
  DEVICE uint2 place() const {
    if (GROUPED && !SLOTS) return {u32(index) / n_tiles, u32(index) % n_tiles};  // no wait for the count of tiles
    if (m_tiles == 1) return {0, u32(index)};
    const u32 first = u32(index) / (a.band * n_tiles) * a.band, within = index - first * n_tiles;
    const u32 height = max(1, min(a.band, m_tiles - int(first)));
    return {first + within % height, within / height};
  }
  DEVICE void look_up() {
    if (GROUPED) entry = load_fresh_pair(a.table + 1 + min(place().x, u32(a.m_tiles - 1)));
  }
};
