// A warpgroup's main loop for 4-bit weights. Part of matmul.cu.
//
// With FACTORED, the tensor cores multiply the weights' whole steps, and the sums are kept in units of the current
// group's scale. That saves a multiplication and a rounding for each weight, and costs one for each sum and group, so
// it pays for few tokens.

constexpr int GROUP_STEPS = GROUP_SIZE / 16;  // a stage has 8 steps of 16 inputs
constexpr bool FACTORED = 2 * TOKENS <= GROUP_SIZE;

// The low byte of a subnormal bf16, or of an fp16 from 1024 on, adds its own value, so no conversion is needed. Its
// first nibble is of a thread's upper channel, and its second of the LOWER one.
template <bool LOWER> struct QParams {
  static constexpr u32 BASE = BF16 ? 0 : 0x64006400, MASK = 0x000F000F << 4 * LOWER;
  static constexpr u32 POWER = BF16 ? (LOWER ? 0x7D007D00 : 0x7F007F00) : (LOWER ? 0x2C002C00 : 0x3C003C00);
  static constexpr float STEPS_IN_ONE = BF16 ? 64 : 1;  // after multiplying by POWER, as bf16 has none above 2^127
  float scale = 1;
  u32 minus_zero, halves;

  // Returns the factor that takes the sums into this group's units.
  DEVICE float load(u32 word) {
    const float before = scale;
    scale = __uint_as_float(word & ~15);
    if (FACTORED && TOKENS > 8 && fabsf(scale) < 1e-20f) scale = 1e-20f;  // the sums are divided by it
    minus_zero = multiply_pairs((word & 15) * (MASK / 15) + BASE, POWER | 0x80008000);
    halves = to_half2(unit(), unit());
    return before * reciprocal(scale);
  }
  DEVICE float unit() const { return scale * STEPS_IN_ONE; }
  DEVICE u32 dequantize(u32 nibbles) const {
    const u32 steps = multiply_add_pairs(mask_and_fill(nibbles, MASK, BASE), POWER, minus_zero);
    return FACTORED ? steps : multiply_pairs(steps, halves);
  }
};

// A thread's part of its warpgroup's block of weights.
struct Block {
  u32 at;
  uint4 left, right;

  DEVICE Block(const Pipeline& ring, int warp) : at(ring.w() + warp / 4 * BLOCK_BYTES) {
    left = shared_quad(at + threadIdx.x % 128 * 16), right = shared_quad(at + 2048 + threadIdx.x % 128 * 16);
  }
  DEVICE uint2 qparams(int step) const {
    return shared_pair(at + 4096 + step / GROUP_STEPS * 256 + threadIdx.x % 128 / 4 * 8);
  }
  // For the left operands' register `index`, counted from `step` on. A step has four.
  DEVICE u32 nibbles(int step, int index) const {
    const u32 words[8] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
    return words[step + index / 4] >> index % 4 / 2 * 8;
  }
};

#if TOKENS == 8
// So narrow a wgmma mostly waits. Each warp multiplies by itself, in two chains, and scales each group's sums.
DEVICE void mainloop(Sums& sums, Pipeline& ring, const TileScheduler& tiles, int warp) {
  const int lane = threadIdx.x % 32;
  const u32 own = lane % 8 * 128 + (lane / 8 ^ lane % 8) * 16;
#pragma unroll 1
  for (int k = 0; k < tiles.k_count; ++k, ring.advance()) {
    wait_barrier(ring.full(), ring.parity);
    const Block block(ring, warp);
#pragma unroll
    for (int first = 0; first < 8; first += GROUP_STEPS) {
      QParams<false> upper;
      QParams<true> lower;
      const uint2 pair = block.qparams(first);
      upper.load(pair.x), lower.load(pair.y);
      Sums even = {}, odd = {};
#pragma unroll
      for (int step = first; step < first + GROUP_STEPS; step += 2) {
        const uint4 x = shared_matrices(ring.x() + step / 4 * TOKENS * 128 + (own ^ step % 4 * 32));
        u32 w[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32 nibbles = block.nibbles(step, i);
          w[i / 4][i % 4] = i % 2 ? lower.dequantize(nibbles) : upper.dequantize(nibbles);
        }
        mma(even, w[0], {x.x, x.y}), mma(odd, w[1], {x.z, x.w});
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += (even[i] + odd[i]) * (i < 2 ? upper.unit() : lower.unit());
    }
    release(ring.empty());
  }
}
#else
DEVICE void wgmma(Sums& sums, const u32 (&w)[4], u64 x) {
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA " " SUMS_TEXT ", {" IN0 ", " IN1 ", " IN2 ", " IN3 "}, " IN4
               ", 1, 1, 1, 0;" : SUMS(sums) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(x));
}

DEVICE void rescale(Sums& sums, float upper, float lower) {
  pin(sums);
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; ++i) sums[i] *= i % 4 < 2 ? upper : lower;
  pin(sums);
}

// One batch of steps is dequantized while the batch before is multiplied.
DEVICE void mainloop(Sums& sums, Pipeline& ring, const TileScheduler& tiles, int warp) {
  constexpr int WANTED = TOKENS * GROUPS >= 512 || (GROUPS == 5 && TOKENS == 64) ? 1  // the sums leave few registers
                         : (GROUPS == 1 && TOKENS >= 64) || (GROUPS == 2 && TOKENS == 128) ? 4 : 2;
  constexpr int BATCH = WANTED < GROUP_STEPS ? WANTED : GROUP_STEPS;
  QParams<false> upper;
  QParams<true> lower;
  u32 last = 0;
  pin(sums);
#pragma unroll 1
  for (int k = 0; k < tiles.k_count; ++k, ring.advance()) {
    wait_barrier(ring.full(), ring.parity);
    const u64 x = smem_descriptor(ring.x());
    const Block block(ring, warp);
#pragma unroll
    for (int first = 0; first < 8; first += BATCH) {
      const bool starts_group = first % GROUP_STEPS == 0;
      float2 factors;
      if (starts_group) {
        const uint2 pair = block.qparams(first);
        factors = {upper.load(pair.x), lower.load(pair.y)};
      }
      u32 w[BATCH][4];
#pragma unroll
      for (int i = 0; i < 4 * BATCH; ++i) {
        const u32 nibbles = block.nibbles(first, i);
        w[i / 4][i % 4] = i % 2 ? lower.dequantize(nibbles) : upper.dequantize(nibbles);
        asm volatile("" : "+r"(w[i / 4][i % 4])::"memory");
      }
      if (FACTORED && starts_group) wgmma_wait<0>(), rescale(sums, factors.x, factors.y);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) wgmma(sums, w[i], x + (first + i) / 4 * TOKENS * 8 + (first + i) % 4 * 2);
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && k > 0) release(last);
    }
    last = ring.empty();
  }
  wgmma_wait<0>();
  pin(sums);
  release(last);
  if (FACTORED) rescale(sums, upper.unit(), lower.unit());
}
#endif
