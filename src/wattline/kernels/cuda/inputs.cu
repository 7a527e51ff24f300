// Makes the rows of x for matmul.cu: a norm, an activation or a gather, and then quantization, in one pass.
//
// From config.h: NORM (RMSNorm), with RESIDUAL added first; or SWIGLU, of a row of gates and then as many values.
// With ROUTED, each pair of a token and an expert has the row that route.cu gave it. The token is gathered there, or
// with SWIGLU the row is scaled by the router's weight, so that the GEMM's results need only be added up.
// Without QUANTIZED the rows stay 16-bit. With it: INT8, SYMMETRIC, STATIC, PER_TENSOR, BLOCKS (a scale for each 128
// values), and ZEROS, set where either side has zero points. A thread holds VECTORS of 8 values.
#include "ptx.cuh"

constexpr bool GATHERS = ROUTED && !SWIGLU, WEIGHS = ROUTED && SWIGLU;

struct Arguments {
  const u16* x;           // rows start on 16 bytes and are zero from k up to a multiple of 8
  u8* values;             // rows of k rounded up to 128
  u32* tokens;            // [3][m]: scales, zero points, sums of values; with BLOCKS, [k / 128][m rounded up to 4]
  const u16 *low, *high;  // the whole tensor's range, for PER_TENSOR
  const uint4* weight;    // of the norm
  const uint4* residual;  // contiguous
  uint4* sum;             // of x and the residual
  const u32* rows;        // each pair's, or -1
  const float* shares;    // the router's weights
  u32* owners;            // each row's token, if the GEMM adds up its results; or null
  uint4* totals;          // what it adds them to
  const u8* blocks;       // the GEMM's weights
  long long pitch;
  int m, k;
  int parts;              // blocks that share a row, where nothing is reduced along all of it
  int top;                // pairs a token
  int total_vectors;      // of a row of totals
  float epsilon;
  float scale;            // for STATIC
  int zero;
  int workers;            // blocks that make rows; any after them fetch weights
  int streams;            // the GEMM's rows of weight blocks, times its split of K
  int split, phases, tile_rows, early_bytes;
};

// After an ordinary kernel, the GEMM starts a microsecond after this one. Meanwhile its first bytes go into L2.
DEVICE void prefetch_weights(const Arguments& a) {
  const int k_blocks = (a.k + 127) / 128, stream = threadIdx.x * (gridDim.x - a.workers) + blockIdx.x - a.workers;
  const int row = stream / a.split, phase = row / a.tile_rows % a.phases;
  const u32 block = row * k_blocks + k_blocks * (stream % a.split) / a.split + k_blocks * phase / a.phases;
  if (stream < a.streams) prefetch_bytes(a.blocks + u64(block) * 8192, a.early_bytes);
}

DEVICE float half_of(uint4 v, int i) { return to_float((i < 2 ? v.x : i < 4 ? v.y : i < 6 ? v.z : v.w) >> i % 2 * 16); }

// Eight values. What a norm or SwiGLU makes stays in float32 until it is quantized, as in a compiled graph.
struct Vector {
  static constexpr bool MADE = NORM || SWIGLU;
  uint4 loaded;
  float made[8];

  DEVICE float operator[](int i) const { return MADE ? made[i] : half_of(loaded, i); }
  DEVICE uint4 halves() const {
    if (!MADE) return loaded;
    const auto pair = [this](int i) { return to_half2(made[i], made[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  // How far they reach below and above zero. The floats' bits order like integers, with NaN on top.
  DEVICE uint2 range() const {
    if (MADE) {
      int low = 0, high = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        low = max(low, __float_as_int(made[i]) ^ (1 << 31)), high = max(high, __float_as_int(made[i]));
      return {u32(low), u32(high)};
    }
    const uint4 v = loaded;
    const u32 low = min_pairs(min_pairs(min_pairs(v.x, v.y), min_pairs(v.z, v.w)), 0);
    const u32 high = max_pairs(max_pairs(max_pairs(v.x, v.y), max_pairs(v.z, v.w)), 0);
    const auto larger = [](u32 pair) { return __float_as_uint(to_float(max(pair & 0x7FFF, pair >> 16 & 0x7FFF))); };
    return {larger(low), larger(high)};
  }
};

DEVICE float silu(float gate) { return __fdividef(gate, 1.f + __expf(-gate)); }

DEVICE float warp_sum(float part) {
#pragma unroll
  for (int step = 16; step; step /= 2) part += __shfl_xor_sync(ALL, part, step);
  return part;
}

DEVICE void normalize(Vector (&row)[VECTORS], const uint4 (&weight)[VECTORS], const Arguments& a) {
  __shared__ float of_warp[32];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8 * VECTORS; ++i) squares += row[i / 8][i % 8] * row[i / 8][i % 8];
  const int lane = threadIdx.x % 32;
  squares = warp_sum(squares);
  if (lane == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  const float factor = rsqrtf(warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0.f) / a.k + a.epsilon);
#pragma unroll
  for (int i = 0; i < 8 * VECTORS; ++i) row[i / 8].made[i % 8] *= factor * half_of(weight[i / 8], i % 8);
}

// The largest magnitude among the 128 values of 16 neighbouring lanes.
DEVICE float block_peak(const Vector& v) {
  u32 peak = max(v.range().x, v.range().y);
#pragma unroll
  for (int step = 8; step; step /= 2) peak = max(peak, __shfl_xor_sync(ALL, peak, step));
  return __uint_as_float(peak);
}

DEVICE float scale_of(float span) {
  const float scale = __fmul_rn(span, float(1.0 / (!INT8 ? 448 : SYMMETRIC ? 127 : 255)));
  return scale < 1e-30f ? 1e-30f : scale;  // not fmaxf, which would lose a NaN
}

DEVICE uint2 row_range(const Vector (&row)[VECTORS]) {
  __shared__ uint2 of_warp[32];
  u32 low = 0, high = 0;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) low = max(low, row[v].range().x), high = max(high, row[v].range().y);
  low = __reduce_max_sync(ALL, low), high = __reduce_max_sync(ALL, high);
  const int lane = threadIdx.x % 32;
  if (lane == 0) of_warp[threadIdx.x / 32] = {low, high};
  __syncthreads();
  const uint2 part = lane < blockDim.x / 32 ? of_warp[lane] : uint2{0, 0};
  return {__reduce_max_sync(ALL, part.x), __reduce_max_sync(ALL, part.y)};
}

DEVICE uint2 tensor_range(const Arguments& a) {
  const float below = to_float(min_pairs(*a.low, 0) & 0x7FFF), above = to_float(max_pairs(*a.high, 0) & 0x7FFF);
  return {__float_as_uint(below), __float_as_uint(above)};
}

DEVICE int row_sum(int part) {
  __shared__ int of_warp[32];
  const int lane = threadIdx.x % 32;
  part = __reduce_add_sync(ALL, part);
  if (lane == 0) of_warp[threadIdx.x / 32] = part;
  __syncthreads();
  return __reduce_add_sync(ALL, lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

DEVICE u32 round_four(const Vector& v, int first, float inverse, int zero) {
  float steps[4];
  int whole[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    steps[i] = __fmul_rn(v[first + i], inverse);
    whole[i] = __float2int_rn(STATIC ? fminf(fmaxf(steps[i], -256.f), 256.f) : steps[i]) + zero;
  }
  u32 bytes;
  if (INT8)
    asm("{\n.reg .b32 top;\ncvt.pack.sat.s8.s32.b32 top, %4, %3, 0;\ncvt.pack.sat.s8.s32.b32 %0, %2, %1, top;\n}"
        : "=r"(bytes) : "r"(whole[0]), "r"(whole[1]), "r"(whole[2]), "r"(whole[3]));
  else
    asm("{\n.reg .b16 low, top;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\ncvt.rn.satfinite.e4m3x2.f32 top, %4, %3;\n"
        "mov.b32 %0, {low, top};\n}" : "=r"(bytes) : "f"(steps[0]), "f"(steps[1]), "f"(steps[2]), "f"(steps[3]));
  return bytes;
}

DEVICE int add_bytes(u32 bytes, int sum) {
  asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(bytes));
  return sum;
}

DEVICE void quantize(const Vector (&row)[VECTORS], const Arguments& a, int token, int first) {
  const int padded_k = (a.k + 127) / 128 * 128;
  float scale = a.scale;
  int zero = SYMMETRIC ? 0 : a.zero;
  if (!STATIC && !BLOCKS) {
    const uint2 range = PER_TENSOR ? tensor_range(a) : row_range(row);
    const float below = __uint_as_float(range.x), above = __uint_as_float(range.y);
    scale = scale_of(SYMMETRIC ? __uint_as_float(max(range.x, range.y)) : below + above);
    if (!SYMMETRIC) zero = min(__float2int_rn(__fmul_rn(below, __frcp_rn(scale))) - 128, 127);
  }

  int sum = 0;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const int vector = first + v * blockDim.x;
    if (BLOCKS) scale = scale_of(block_peak(row[v]));
    const float inverse = __frcp_rn(scale);
    if (vector * 8 >= padded_k) continue;
    const uint2 bytes = {round_four(row[v], 0, inverse, zero), round_four(row[v], 4, inverse, zero)};
    reinterpret_cast<uint2*>(a.values + u64(token) * padded_k)[vector] = bytes;
    if (BLOCKS && vector % 16 == 0) a.tokens[u64(vector / 16) * ((a.m + 3) & ~3) + token] = __float_as_uint(scale);
    sum = add_bytes(bytes.x, add_bytes(bytes.y, sum));
  }
  if (ZEROS) sum = row_sum(sum) - (padded_k - a.k) * zero;  // the padding was rounded to the zero point
  if (!BLOCKS && threadIdx.x == 0) {
    a.tokens[token] = __float_as_uint(scale);
    if (ZEROS) a.tokens[a.m + token] = zero, a.tokens[2 * a.m + token] = sum;
  }
}

// All the blocks of a token share the work.
DEVICE void clear_totals(const Arguments& a) {
  const int blocks = a.top * a.parts;
  uint4* totals = a.totals + u64(blockIdx.x / blocks) * a.total_vectors;
  for (int i = blockIdx.x % blocks * blockDim.x + threadIdx.x; i < a.total_vectors; i += blocks * blockDim.x)
    totals[i] = {};
}

extern "C" __global__ void __launch_bounds__(512) wattline_inputs(const Arguments a) {
  if (!GATHERS) pdl_launch_dependents();
  if (blockIdx.x >= a.workers) return prefetch_weights(a);
  const int index = blockIdx.x / a.parts, first = blockIdx.x % a.parts * VECTORS * blockDim.x + threadIdx.x;
  const auto load = [&](uint4(&into)[VECTORS], const uint4* from) {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      into[v] = (first + v * blockDim.x) * 8 < a.k ? from[first + v * blockDim.x] : uint4{};
  };
  uint4 x[VECTORS], other[VECTORS], weight[VECTORS];
  int token = WEIGHS ? load_fresh(a.rows + index) : index;  // the routing ended before the first GEMM began
  pdl_wait();
  if (GATHERS) pdl_launch_dependents();  // only now, as the GEMM reads the routing at once

  if (GATHERS) token = a.rows[index];
  const uint4* source = reinterpret_cast<const uint4*>(a.x + (GATHERS ? index / a.top : max(token, 0)) * a.pitch);
  const float share = WEIGHS ? a.shares[index] : 1.f;
  load(x, source);
  if (NORM) load(weight, a.weight);
  if (RESIDUAL) load(other, a.residual + u64(index) * (a.k / 8));
  if (SWIGLU) load(other, source + a.k / 8);
  if (WEIGHS && a.owners) clear_totals(a);
  if (token < 0) return;
  if (WEIGHS && a.owners && first == 0) a.owners[token] = index / a.top;

  Vector row[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const int vector = first + v * blockDim.x;
    row[v].loaded = x[v];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = half_of(x[v], i);
      row[v].made[i] = SWIGLU ? silu(value) * half_of(other[v], i) : RESIDUAL ? value + half_of(other[v], i) : value;
      if (WEIGHS) row[v].made[i] *= share;
    }
    if (RESIDUAL && vector * 8 < a.k) a.sum[u64(index) * (a.k / 8) + vector] = row[v].halves();
  }
  if (NORM) normalize(row, weight, a);
  if (QUANTIZED) return quantize(row, a, token, first);

  const int vectors = (a.k + 127) / 128 * 16;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (const int vector = first + v * blockDim.x; vector < vectors)
      reinterpret_cast<uint4*>(a.values)[u64(token) * vectors + vector] = row[v].halves();
}
