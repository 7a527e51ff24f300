// Each token's sum of its experts' results, in the router's order, so that it repeats to the last bit.
// From config.h: TOP, the experts a token.
#include "ptx.cuh"

struct Arguments {
  const uint4* results;
  const u32* rows;  // [m][TOP], from route.cu
  uint4* out;
  int vectors;      // of a row
};

extern "C" __global__ void __launch_bounds__(128) wattline_combine(const Arguments a) {
  pdl_launch_dependents();
  const u32 parts = (a.vectors + 127) / 128, token = blockIdx.x / parts;
  const int vector = blockIdx.x % parts * 128 + threadIdx.x;
  int rows[TOP];
#pragma unroll
  for (int i = 0; i < TOP; ++i) rows[i] = load_fresh(a.rows + token * TOP + i);  // routed before the first GEMM began
  pdl_wait();
  if (vector >= a.vectors) return;

  uint4 results[TOP];
#pragma unroll
  for (int i = 0; i < TOP; ++i) results[i] = rows[i] < 0 ? uint4{} : a.results[u64(rows[i]) * a.vectors + vector];
  float sums[8] = {};
#pragma unroll
  for (int i = 0; i < TOP; ++i) {
    const u32 words[4] = {results[i].x, results[i].y, results[i].z, results[i].w};
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] += to_float(words[j / 2] >> j % 2 * 16);
  }
  a.out[u64(token) * a.vectors + vector] = {
      to_half2(sums[0], sums[1]), to_half2(sums[2], sums[3]), to_half2(sums[4], sums[5]), to_half2(sums[6], sums[7])};
}
