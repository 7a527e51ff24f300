// out = x · Wᵀ for every scheme, for 16-bit weights (DENSE), and for any number of tokens.
//
// The GEMM is computed transposed: wgmma's left operand is fixed at 64 rows while its right one goes down to 8,
// and only the left one may come from registers, where 4-bit weights are dequantized. One producer thread fills a
// ring of shared-memory stages by TMA; a tile is TOKENS tokens by GROUPS blocks of 64 channels, and each
// of the WARPGROUPS consumers multiplies one such block.
//
// Block FP8 scales the sums of every stage, and transposed, a thread needs a scale for each of its many tokens. Loading
// those starves the tensor cores of shared memory, so large tiles stand UPRIGHT: in each of its PASSES, a warpgroup
// multiplies 64 tokens by all the channels. Where registers hold two stages' sums, the stages are OVERLAPPED.
//
// A cluster holds SHARE, STACK or SPLIT blocks. SHARE neighbours along the channels each fetch a part of their tokens
// and multicast it, and STACK neighbours along the tokens do so with their weights. SPLIT blocks each take a part of K
// (split-K), and their sums are added in a fixed order.
//
// With SLOTS, blocks are persistent and walk over the tiles, and results leave through that many staging buffers.
// Where the last wave would leave most SMs idle, its tiles are cut along the channels, and some warpgroups sit out.
//
// With GROUPED, W is a stack of experts, x is sorted by expert, and route.cu's table says where each tile lies. The
// table is complete before this kernel starts, because the kernel between them waits for it first. With SUMMED too, a
// row's results are added to those of the token that owns it, which start as zeros.
//
// Also from config.h: INT8, INT4, BLOCKS (block FP8), DENSE, ZEROS, GROUP_SIZE, THREADS, BLOCK_BYTES, STAGES, the *_AT
// offsets into shared memory, and wgmma's text, whose operand list depends on the tile.
#include "ptx.cuh"

struct Arguments {
  TensorMap x_map;
  TensorMap rest_map;   // the same, in boxes of the rows that whole ones leave over
  TensorMap out_map;    // with SLOTS
  TensorMap scale_map;  // with BLOCKS, of `tokens`
  const u8* blocks;     // see packing.py
  const u32* channels;  // scales, zero points and sums; see packing.py
  const u16* bias;      // or null
  const u32* tokens;    // see inputs.cu
  const uint2* table;   // with GROUPED
  const u32* owners;    // with SUMMED, each row's token
  u16* out;             // rows of n rounded up to 8
  int m, n, k_blocks;   // n is one expert's
  int m_tiles;          // with GROUPED, the most that there can be
  int band;             // token tiles that go through all channels together, so that they stay in L2
  int pace;             // clocks that memory takes to deliver a stage to every running block
  int whole, pieces;    // each tile after the first `whole` is cut into so many pieces
  int window;           // stages that a block may have asked for and not received
  int head;             // stages of weights that it sends for before anything else
  int phases;           // neighbouring tiles start at so many points of K, and wrap around
  int past_l2;          // whether the results are more than L2 could keep
};

#if INT8
using Sum = int;
#define SUM "+r"
#else
using Sum = float;
#define SUM "+f"
#endif

// Pieces of a wgmma's result, 8 columns wide. A thread holds four sums of each: two channels by two tokens.
constexpr int OCTETS = TOKENS / 8 * GROUPS / WARPGROUPS;
constexpr int X_BYTES = TOKENS * 128 * (INT4 ? 2 : 1), W_BYTES = GROUPS * BLOCK_BYTES;
constexpr int SCALE_BYTES = BLOCKS ? TOKENS * 4 + GROUPS * 16 : 0;  // of each token, then of each block
constexpr int SCALE_ROOM = (SCALE_BYTES + 127) / 128 * 128;
constexpr int PLANES = INT4 || DENSE || BLOCKS ? 0 : ZEROS ? 3 : 1;
constexpr bool PERSISTENT = SLOTS || (GROUPED && SPLIT == 1);
constexpr bool CUTS = SLOTS && GROUPS > 1 && !GROUPED && !UPRIGHT;
constexpr int PEERS = SHARE * STACK, CLUSTER = PEERS * SPLIT;
constexpr int UNITS = 4 * WARPGROUPS * OCTETS;  // each warp's octets, dealt in turn to the SPLIT blocks
constexpr bool INBOX_IN_RING = SPLIT > 1 && INBOX_AT == RING_AT;

using Sums = Sum[4 * OCTETS];

struct Pipeline {
  u32 base;
  int stage = 0;
  u32 parity = 0;

  DEVICE u32 x() const { return base + RING_AT + stage * X_BYTES; }
  DEVICE u32 w() const { return base + RING_AT + STAGES * X_BYTES + stage * W_BYTES; }
  DEVICE u32 scales() const { return base + RING_AT + STAGES * (X_BYTES + W_BYTES) + stage * SCALE_ROOM; }
  DEVICE u32 inbox_full() const { return base + BARRIERS_AT; }
  DEVICE u32 inputs_ready() const { return base + BARRIERS_AT + 8; }
  DEVICE u32 full() const { return base + BARRIERS_AT + 16 + stage * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE Pipeline back(int stages) const {
    const bool wraps = stage < stages;
    return {base, stage - stages + wraps * STAGES, parity ^ wraps};
  }
};

static_assert(sizeof(Arguments) == 640, "hopper.py packs this many bytes");

#include "scheduler.cuh"
#include "producer.cuh"
#include "mainloop.cuh"
#include "epilogue.cuh"

DEVICE void consume(const Arguments& a, Pipeline ring, TileScheduler tiles, int warp) {
  pdl_wait();
  if (threadIdx.x == 0) arrive(ring.inputs_ready());
  pdl_launch_dependents();  // any sooner, and its blocks would crowd onto the SMs that came free first
  if (FED && elected()) feed(a, ring, tiles, warp);
  __syncwarp();
  StagedResults staged{a, ring.base, warp};
  do {
    const Tile tile = tiles.take();
    if (CUTS && warp / 4 >= tile.groups) {
      sit_out(ring, tiles);
      break;
    }
    Epilogue epilogue(a, ring.base, warp, tile);  // its loads land while the wgmmas run
    Sums sums = {};
    if (UPRIGHT && !GROUPED && a.bias && tiles.split == 0) epilogue.start_from_bias(sums);
#if INT4
    mainloop(sums, ring, tiles, warp);
#elif BLOCKS
    mainloop(sums, ring, tiles, warp, tile.end - tile.token);
#else
    mainloop(sums, ring, tiles, warp, [&](int k) { if (DEFERRED) staged.store(k, k + 1); });
#endif
    if (DEFERRED) staged.store(tiles.k_count, ROUNDS);
    epilogue.share_row_words();
    if (SPLIT > 1) epilogue.add_and_store(sums, ring, tiles);
    else if (SLOTS) epilogue.stage(sums, staged);
    else epilogue.store_direct(sums);
  } while (tiles.more());
  if (DEFERRED) staged.store(0, ROUNDS);
  if (SLOTS) tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) wattline_matmul(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 shared[];
  // A shuffled value is known to be the same in a whole warp, and is not computed anew inside the loops.
  const int warp = __shfl_sync(ALL, threadIdx.x / 32, 0);
  const Pipeline ring{__shfl_sync(ALL, u32(__cvta_generic_to_shared(shared)), 0)};
  const TileScheduler tiles(a);

  if (warp == 0 && elected()) {
#pragma unroll  // each turn of a loop would start with a fence
    for (int stage = 0; stage < STAGES; ++stage) {
      init_barrier(Pipeline{ring.base, stage}.full(), 1);
      init_barrier(Pipeline{ring.base, stage}.empty(), 4 * WARPGROUPS * PEERS);
    }
    init_barrier(ring.inputs_ready(), 1);
    if (SPLIT > 1) {
      init_barrier(ring.inbox_full(), 1);
      expect_bytes(ring.inbox_full(), (UNITS - tiles.split + SPLIT - 1) / SPLIT * SPLIT * 512);
    }
    publish_barriers();
  }
  if (warp == 4 * WARPGROUPS && (!GROUPED || tiles.any()) && elected()) prefetch(a, tiles);
  if (GROUPED && !tiles.any()) {
    if (blockIdx.x == 0) pdl_wait();  // a kernel that ends vouches for all before it
    return;
  }
  __syncthreads();
  if (CLUSTER > 1 && !INBOX_IN_RING) arrive_in_cluster();
  if (PEERS > 1) wait_for_cluster();  // split-K waits only when it has sums to send

  // Large tiles need more than an even share of the registers, which a whole producer warpgroup gives up.
  constexpr bool TRADE = THREADS % 128 == 0;
  if (warp >= 4 * WARPGROUPS) {
    if (TRADE) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 40 : 32));
    if (warp == 4 * WARPGROUPS && elected()) produce(a, ring, tiles);
    __syncwarp();
    if (SPLIT > 1) wait_for_inboxes();
  } else {
    if (TRADE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 232 : WARPGROUPS == 3 ? 160 : 112));
    consume(a, ring, tiles, warp);
  }
}
