// Sorts pairs of a token and an expert by expert, and cuts each expert's rows into tiles for matmul.cu. One block.
// The order within an expert varies from run to run, and no result depends on it.
#include "ptx.cuh"

struct Arguments {
  const int* ids;  // each pair's expert; one that is out of range is left out
  int* rows;       // where each pair's token goes, or -1
  uint2* table;    // the count of tiles, then for each its first row, and its expert with its count of rows << 16
  int pairs, experts, tile_tokens;
  int alignment;   // of each expert's first row; a power of two
};

// Of all the threads before this one.
DEVICE uint2 sum_before(uint2 own) {
  __shared__ uint2 of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  uint2 sum = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const uint2 other = {__shfl_up_sync(ALL, sum.x, step), __shfl_up_sync(ALL, sum.y, step)};
    if (lane >= step) sum.x += other.x, sum.y += other.y;
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  const uint2 part = lane < warp ? of_warp[lane] : uint2{0, 0};
  return {sum.x - own.x + __reduce_add_sync(ALL, part.x), sum.y - own.y + __reduce_add_sync(ALL, part.y)};
}

extern "C" __global__ void __launch_bounds__(1024, 1) wattline_route(const Arguments a) {
  __shared__ u32 cursors[1024];
  const u32 thread = threadIdx.x;  // also the expert that it looks after
  pdl_launch_dependents();
  cursors[thread] = 0;
  __syncthreads();
  pdl_wait();

#pragma unroll 8
  for (int pair = thread; pair < a.pairs; pair += blockDim.x)
    if (const u32 expert = a.ids[pair]; expert < a.experts) atomicAdd(cursors + expert, 1);
  __syncthreads();

  const u32 count = cursors[thread], tiles = (count + a.tile_tokens - 1) / a.tile_tokens;
  const uint2 first = sum_before({(count + a.alignment - 1) & -a.alignment, tiles});
  cursors[thread] = first.x;
  for (u32 tile = 0, done = 0; tile < tiles; ++tile, done += a.tile_tokens)
    a.table[1 + first.y + tile] = {first.x + done, thread | min(count - done, a.tile_tokens) << 16};
  if (thread == blockDim.x - 1) a.table[0] = {first.y + tiles, 0};
  __syncthreads();

  constexpr int AT_ONCE = 8;  // loads in flight
  for (int start = thread; start < a.pairs; start += AT_ONCE * blockDim.x) {
    u32 experts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) experts[i] = a.ids[min(start + i * int(blockDim.x), a.pairs - 1)];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (const int pair = start + i * blockDim.x; pair < a.pairs)
        a.rows[pair] = experts[i] < a.experts ? int(atomicAdd(cursors + experts[i], 1)) : -1;
  }
}
