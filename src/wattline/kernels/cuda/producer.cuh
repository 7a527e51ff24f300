// The producer thread, which keeps the ring full. Part of matmul.cu.

// The consumers load the tokens of the first FED stages, side by side, which is quicker than one thread. As many stages
// of weights are then asked for at once, and that slows 4-bit tiles of more than 8 tokens.
constexpr int FED = GROUPED || (INT4 && TOKENS > 8) ? 0 : STAGES * X_BYTES < 32768 ? STAGES : (32767 + X_BYTES) / X_BYTES;
constexpr int HEAD_START = FED ? 2000 : 0;  // clocks' worth of weights that are not paced
constexpr int L2_STAGES = 4;                // fetched early beyond what the ring holds
constexpr u16 ALL_PEERS = (1 << PEERS) - 1;

struct Producer {
  const Arguments& a;
  const TileScheduler& tiles;
  // The blocks that read a weight do so at about the same time, so L2 keeps the tokens. Experts' tiles drift apart.
  const u64 weight_policy = cache_policy(!(GROUPED && SLOTS)), shared_policy = cache_policy(false);

  DEVICE int k_block(const Tile& tile, int k) const {
    k += tile.k_start;
    return tiles.k_first + (k < tiles.k_count ? k : k - tiles.k_count);
  }

  // Rows past the end repeat the last one, and are never stored.
  DEVICE u64 block(const Tile& tile, int group, int k) const {
    return (tile.expert_row + min(tile.row + group, (a.n - 1) / 64)) * a.k_blocks + k_block(tile, k);
  }

  DEVICE void load_weights(const Pipeline& ring, const Tile& tile, int k) const {
    const int tokens = GROUPED ? TOKENS : min(max(a.m - tile.token, 0), TOKENS);
    expect_bytes(ring.full(), tokens * (X_BYTES / TOKENS) + tile.groups * BLOCK_BYTES + SCALE_BYTES);
#pragma unroll
    for (int group = 0; group < GROUPS && group < tile.groups; ++group) {
      constexpr int PART = BLOCK_BYTES / STACK;
      const u64 at = block(tile, group, k);
      const u32 to = ring.w() + group * BLOCK_BYTES + tiles.stack * PART;
      const u8* from = a.blocks + at * BLOCK_BYTES + tiles.stack * PART;
      if (STACK > 1) load_bytes_multicast(to, from, PART, ring.full(), ALL_PEERS, weight_policy);
      else load_bytes(to, from, PART, ring.full(), weight_policy);
      if (BLOCKS)
        load_bytes(ring.scales() + TOKENS * 4 + group * 16, a.channels + at * 4, 16, ring.full(), shared_policy);
    }
  }

  // Many SMs read the same tokens, which goes much faster through a tensor map than as plain bytes. A box is
  // 128 bytes wide, so 16-bit activations take two. TMA is slow to fill rows past the end with zeros, so the last
  // box is shorter, unless GROUPED. What the ring held in their place only goes into sums that are never stored.
  DEVICE void load_tokens(const Pipeline& ring, const Tile& tile, int k) const {
    constexpr int PART = TOKENS / SHARE, BOXES = X_BYTES / TOKENS / 128;
    const int row = tile.token + tiles.share * PART;
    const TensorMap& map = !GROUPED && row + PART > a.m ? a.rest_map : a.x_map;
#pragma unroll
    for (int box = 0; box < BOXES && (GROUPED || row < a.m); ++box) {
      const u32 to = ring.x() + (box * TOKENS + tiles.share * PART) * 128;
      const int column = (k_block(tile, k) * BOXES + box) * 64;
      if (SHARE > 1) tma_load_multicast(to, map, column, row, ring.full(), ALL_PEERS);
      else tma_load(to, map, column, row, ring.full());
    }
    if (BLOCKS) tma_load(ring.scales(), a.scale_map, tile.token, k_block(tile, k), ring.full());
  }

  // Weights do not depend on the kernel before, so they stream in while it finishes: into the ring, then into L2.
  // They are asked for no faster than memory delivers them, or the first tokens would queue behind them all.
  DEVICE int load_early(Pipeline ring, const Tile& tile) const {
    const u32 start = clocks();
    int k = 0;
#pragma unroll 1
    while (k < min(STAGES + L2_STAGES, tiles.k_count)) {
      if (k * a.pace > HEAD_START) {
        const bool ready = has_passed(ring.inputs_ready());
        if (ready && k >= FED) break;
        if (!ready && k * a.pace > HEAD_START + u32(clocks() - start)) continue;
      }
      if (k < STAGES) load_weights(ring, tile, k), ring.advance();
      else
        for (int group = 0; group < GROUPS; ++group)
          prefetch_bytes(a.blocks + block(tile, group, k) * BLOCK_BYTES, BLOCK_BYTES);
      ++k;
    }
    return min(k, STAGES);
  }
};

// This needs no barriers, so it runs while they are set up.
DEVICE void prefetch(const Arguments& a, TileScheduler tiles) {
  const Tile tile = tiles.take();
  const u32 bytes = min(a.head, tiles.k_count - tile.k_start) * BLOCK_BYTES;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group)
    if (bytes) prefetch_bytes(a.blocks + Producer{a, tiles}.block(tile, group, 0) * BLOCK_BYTES, bytes);
  prefetch_map(a.x_map);
  if (!GROUPED) prefetch_map(a.rest_map);
  if (BLOCKS) prefetch_map(a.scale_map);
}

DEVICE void feed(const Arguments& a, Pipeline ring, TileScheduler tiles, int warp) {
  const Producer producer{a, tiles};
  const Tile tile = tiles.take();
#pragma unroll 1
  for (int k = warp; k < min(FED, tiles.k_count); k += 4 * WARPGROUPS) producer.load_tokens({ring.base, k}, tile, k);
}

DEVICE void produce(const Arguments& a, Pipeline ring, TileScheduler tiles) {
  const Producer producer{a, tiles};
  Tile tile = tiles.take();
  const int early = producer.load_early(ring, tile);
  pdl_wait();
#pragma unroll 1
  for (int k = 0; k < early; ++k, ring.advance())
    if (k >= FED) producer.load_tokens(ring, tile, k);

  for (int k = early;; k = 0, tile = tiles.take()) {
#pragma unroll 1
    for (; k < tiles.k_count; ++k, ring.advance()) {
      if (!SLOTS && (INT4 || !GROUPED)) wait_barrier(ring.back(a.window).full(), ring.back(a.window).parity);
      wait_barrier(ring.empty(), ring.parity ^ 1);
      producer.load_weights(ring, tile, k);
      producer.load_tokens(ring, tile, k);
    }
    if (!tiles.more()) break;
  }

  // The block must outlive its neighbours' last signals to it.
#pragma unroll 1
  for (int k = 0; PEERS > 1 && k < STAGES; ++k, ring.advance()) wait_barrier(ring.empty(), ring.parity ^ 1);
}
