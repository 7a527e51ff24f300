// A warpgroup's main loop for block FP8. Part of matmul.cu.
//
// Each stage has scales of its own, so it starts a fresh sum, which is scaled as it is added. The tensor cores need
// other work meanwhile: the warpgroup's next stage if registers allow, or else another warpgroup's.

constexpr int PART = OCTETS / PASSES, SLAB = 64 * WARPGROUPS;
using Fresh = Sum[4 * PART];

DEVICE float scale_at(u32 address) { return __uint_as_float(shared_word(address)); }

// For a thread's two tokens: in each block of channels if UPRIGHT, or else in each octet.
struct Scales {
  float2 pairs[UPRIGHT ? GROUPS : PART];

  DEVICE Scales(const Pipeline& ring, int warp, int pass) {
    const int lane = threadIdx.x % 32;
    const u32 of_tokens = ring.scales() + (UPRIGHT ? pass * SLAB + warp * 16 + lane / 4 : lane % 4 * 2) * 4;
    const u32 of_blocks = ring.scales() + TOKENS * 4;
    if (UPRIGHT) {
      const float upper = scale_at(of_tokens), lower = scale_at(of_tokens + 32);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        const float block = scale_at(of_blocks + group * 16);
        pairs[group] = {upper * block, lower * block};
      }
    } else {
      const float block = scale_at(of_blocks + warp / 4 * 16);
#pragma unroll
      for (int octet = 0; octet < PART; ++octet) {
        const uint2 pair = shared_pair(of_tokens + octet * 32);
        pairs[octet] = {__uint_as_float(pair.x) * block, __uint_as_float(pair.y) * block};
      }
    }
    __syncwarp();
  }

  DEVICE void add(Sums& sums, Fresh& fresh, int pass) const {
    pin(fresh);
#pragma unroll
    for (int i = 0; i < 4 * PART; ++i) {
      const float2 pair = pairs[UPRIGHT ? i / 32 : i / 4];
      sums[4 * PART * pass + i] += fresh[i] * ((UPRIGHT ? i / 2 : i) % 2 ? pair.y : pair.x);
    }
  }
};

// The low words of the first stage's descriptors. Any work on them between two stages leaves the tensor cores idle.
struct Operands {
  u32 x, w;

  DEVICE Operands(Pipeline ring, int group) {
    ring.stage = 0;
    x = __shfl_sync(ALL, u32(smem_descriptor(ring.x() + (UPRIGHT ? group * 8192 : 0))), 0);
    w = __shfl_sync(ALL, u32(smem_descriptor(ring.w() + (UPRIGHT ? 0 : group * BLOCK_BYTES))), 0);
  }

  DEVICE void multiply(Fresh& fresh, int stage, int pass) const {
    const auto at = [](u32 low) { return smem_descriptor(0) >> 32 << 32 | low; };
    const u32 tokens = x + stage * (X_BYTES / 16) + pass * SLAB * 8, weights = w + stage * (W_BYTES / 16);
    const u32 left = UPRIGHT ? tokens : weights, right = UPRIGHT ? weights : tokens;
    pin(fresh);
    wgmma_fence();
    wgmma<0>(fresh, at(left), at(right));
#pragma unroll
    for (int step = 1; step < 4; ++step) wgmma(fresh, at(left + 2 * step), at(right + 2 * step));
    wgmma_commit();
  }
};

struct BlockLoop {
  Sums& sums;
  Pipeline& ring;
  const TileScheduler& tiles;
  const int warp;
  const Operands operands{ring, warp / 4};

  DEVICE void plain(int passes) {
    Fresh fresh = {};
#pragma unroll 1
    for (int k = 0; k < tiles.k_count; ++k, ring.advance()) {
      wait_barrier(ring.full(), ring.parity);
      if (!passes) release(ring.empty());
#pragma unroll
      for (int pass = 0; !OVERLAPPED && pass < PASSES && pass < passes; ++pass) {
        operands.multiply(fresh, ring.stage, pass);
        const Scales scales(ring, warp, pass);
        wgmma_wait<0>();
        if (pass == passes - 1) release(ring.empty());
        scales.add(sums, fresh, pass);
      }
    }
  }

  // Left to themselves, warpgroups multiply at the same time, and then scale at the same time.
  DEVICE void in_turn() {
    const int group = warp / 4, next = group + 1 == WARPGROUPS ? 0 : group + 1;
    Fresh fresh = {};
    if (next == 0) pass_turn(0);
    wait_barrier(ring.full(), ring.parity);
    int left = tiles.k_count;
#pragma unroll 1
    do {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (pass) wait_barrier(ring.full(), ring.parity);  // only a branch keeps ptxas from scaling within the turn
        take_turn(group);
        operands.multiply(fresh, ring.stage, pass);
        if (next || pass < PASSES - 1 || left > 1) pass_turn(next);
        const Scales scales(ring, warp, pass);
        const u32 empty = ring.empty();
        if (pass == PASSES - 1) {
          ring.advance();
          if (--left) wait_barrier(ring.full(), ring.parity);
        }
        wgmma_wait<0>();
        if (pass == PASSES - 1) release(empty);
        scales.add(sums, fresh, pass);
      }
    } while (left);
  }

  // If a wgmma were in flight from one turn of a loop to the next, ptxas would serialize them all. So the stages go
  // in unrolled runs, and those left over in shorter ones.
  template <int RUN> DEVICE void overlapped(int left) {
    Fresh fresh[2] = {};
#pragma unroll 1
    for (; left >= RUN; left -= RUN) {
      Pipeline before = ring;
#pragma unroll
      for (int i = 0; i <= RUN; ++i) {
        const Pipeline own = ring;
        if (i < RUN) {
          wait_barrier(ring.full(), ring.parity);
          operands.multiply(fresh[i % 2], ring.stage, 0);
          ring.advance();
        }
        if (i > 0) {
          const Scales scales(before, warp, 0);
          i < RUN ? wgmma_wait<1>() : wgmma_wait<0>();
          release(before.empty());
          scales.add(sums, fresh[(i + 1) % 2], 0);
          pin(sums);
        }
        before = own;
      }
    }
    if constexpr (RUN > 1) overlapped<RUN / 2>(left);
  }
};

DEVICE void mainloop(Sums& sums, Pipeline& ring, const TileScheduler& tiles, int warp, int tokens) {
  BlockLoop loop{sums, ring, tiles, warp};
  tokens = __shfl_sync(ALL, max(tokens, 0), 0);
  const int passes = UPRIGHT ? min(PASSES, (tokens - warp / 4 * 64 + SLAB - 1) / SLAB) : 1;
  if (OVERLAPPED && passes > 0) loop.overlapped<8>(tiles.k_count);
  else if (!OVERLAPPED && UPRIGHT && WARPGROUPS > 1 && tokens > TOKENS - 64) loop.in_turn();
  else loop.plain(passes);
}
