// A warpgroup's main loop. Part of matmul.cu.

// Keeps the compiler from moving uses of the sums across the asynchronous wgmmas.
template <int COUNT> DEVICE void pin(Sum (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : SUM(sums[i])::"memory");
}

// Each warp frees a stage in every block that writes into it.
DEVICE void release(u32 empty) {
  const int lane = threadIdx.x % 32;
  if (PEERS == 1 && lane == 0) arrive(empty);
  if (PEERS > 1 && lane < PEERS) arrive_in_block(empty, lane);
}

// A warpgroup that has no channels in a tile still frees its stages.
DEVICE void sit_out(Pipeline ring, const TileScheduler& tiles) {
#pragma unroll 1
  for (int k = 0; k < tiles.k_count; ++k, ring.advance()) {
    wait_barrier(ring.full(), ring.parity);
    release(ring.empty());
  }
}

#if INT4
#include "int4_mainloop.cuh"
#else

template <int ADDS = 1> DEVICE void wgmma(Sum (&sums)[4 * OCTETS / PASSES], u64 left, u64 right) {
#if INT8
#define SIGNS ""
#elif DENSE  // byte for byte as with 8 bits: a step takes 32 bytes of each row
#define SIGNS ", 1, 1, 0, 0"
#else
#define SIGNS ", 1, 1"
#endif
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA " " SUMS_TEXT ", " IN0 ", " IN1 ", " IN2 SIGNS ";"
               : SUMS(sums) : "l"(left), "l"(right), "n"(ADDS));
}

#if BLOCKS
#include "block_mainloop.cuh"
#else

// `meanwhile(k)` runs while the tensor cores work on stage k.
template <class Work>
DEVICE void mainloop(Sums& sums, Pipeline& ring, const TileScheduler& tiles, int warp, Work meanwhile) {
  // FP8 tensor cores drop what is small beside their sum. Where registers allow, each stage starts a sum of its own.
  constexpr bool AFRESH = !INT8 && !DENSE && TOKENS <= 64;
  // Small tiles are memory-bound, so they free a stage at once. Large ones keep the tensor cores a stage ahead.
  constexpr int PENDING = TOKENS > 32 && !AFRESH;
  Sums fresh = {};
  Sums& into = AFRESH ? fresh : sums;
  u32 last = 0;
  pin(into);
#pragma unroll 1
  for (int k = 0; k < tiles.k_count; ++k, ring.advance()) {
    wait_barrier(ring.full(), ring.parity);
    const u64 w = smem_descriptor(ring.w() + warp / 4 * BLOCK_BYTES), x = smem_descriptor(ring.x());
    wgmma_fence();
    wgmma<!AFRESH>(into, w, x);
#pragma unroll
    for (int step = 1; step < 4; ++step) wgmma(into, w + 2 * step, x + 2 * step);
    wgmma_commit();
    wgmma_wait<PENDING>();
    if (!PENDING || k > 0) release(PENDING ? last : ring.empty());
    meanwhile(k);
    last = ring.empty();
    if (AFRESH) {
      pin(fresh);
#pragma unroll
      for (int i = 0; i < 4 * OCTETS; ++i) sums[i] += fresh[i];
      pin(fresh);
    }
  }
  wgmma_wait<0>();
  pin(sums);
  if (PENDING) release(last);
}

#endif
#endif
