// From sums to stored results: zero points, scales, bias, and the transpose back. Part of matmul.cu.

DEVICE u32 bits_of(int sum) { return sum; }
DEVICE u32 bits_of(float sum) { return __float_as_uint(sum); }
DEVICE void add_bits(int& sum, u32 bits) { sum += bits; }
DEVICE void add_bits(float& sum, u32 bits) { sum += __uint_as_float(bits); }

constexpr int ROUNDS = (OCTETS + 7) / 8;

// How far an octet lies from a warp's first, in tokens and in channels.
DEVICE int2 offset_of(int octet) {
  return UPRIGHT ? int2{octet / (8 * GROUPS) * 64 * WARPGROUPS, octet % (8 * GROUPS) * 8} : int2{8 * octet, 0};
}

// A tile's results. They go in rounds of 64 by 64 to a staging buffer, which TMA drains in boxes of 32 tokens. Where
// registers allow, that is DEFERRED until the next tile is being multiplied.
struct StagedResults {
  const Arguments& a;
  const u32 base;
  const int warp;
  int slot = 0, token = 0, end = 0, channel = 0;
  uint2 y[OCTETS] = {};

  DEVICE void store(int from_round, int to_round) {
    const int group = warp / 4, lane = threadIdx.x % 32;
    const u32 own = UPRIGHT ? (warp % 4 * 16 + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16
                            : (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    if (from_round >= ROUNDS) return;
#pragma unroll
    for (int first = 0; first < OCTETS; first += 8) {
      const int2 at = {token + offset_of(first).x, channel + offset_of(first).y};
      if (first / 8 < from_round || first / 8 >= to_round || (DEFERRED && at.x >= end)) continue;
      const int count = min(8, OCTETS - first);
      const u32 buffer = base + (group * SLOTS + slot) * 8192;
      if (threadIdx.x % 128 == 0) tma_store_wait<SLOTS ? SLOTS - 1 : 0>();
      sync_warpgroup(group);
#pragma unroll
      for (int i = 0; i < count; i += 2)
        if (UPRIGHT) store_matrices(buffer + (own ^ i * 16), y[first + i], y[first + i + 1]);
        else store_transposed(buffer + i * 1024 + own, y[first + i], y[first + i + 1]);
      fence_proxy_async();
      sync_warpgroup(group);
      if (threadIdx.x % 128 == 0) {
#pragma unroll
        for (int i = 0; i < count; i += 4)
          if (at.x + 8 * i < end) tma_store(a.out_map, at.y, at.x + 8 * i, buffer + i * 1024, cache_policy(a.past_l2));
        tma_store_commit();
      }
      slot = slot + 1 == SLOTS ? 0 : slot + 1;
    }
  }
};

struct Epilogue {
  static constexpr int TOKEN_LOADS = (TOKENS + 127) / 128;
  const Arguments& a;
  const u32 base;
  const int warp, lane = threadIdx.x % 32, thread = threadIdx.x % 128;
  const int token, end, channel;  // this warp's first of each, and the end of the tile's tokens
  u32 of_channel[2][3], of_token[TOKEN_LOADS][3], bias[2];

  DEVICE Epilogue(const Arguments& a, u32 base, int warp, const Tile& tile)
      : a(a), base(base), warp(warp), token(tile.token + (UPRIGHT ? warp * 16 : 0)), end(tile.end),
        channel(tile.row * 64 + (UPRIGHT ? 0 : warp * 16)) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = min(channel + 8 * row + lane / 4, a.n - 1);
      // A branch around this load would make the warp wait for it here.
      bias[row] = GROUPED || UPRIGHT ? 0 : load_half(a.bias ? a.bias + own : reinterpret_cast<const u16*>(a.blocks));
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane)
        of_channel[row][plane] = load_word(a.channels + plane * a.n + tile.expert_row * 64 + own);
    }
#pragma unroll
    for (int i = 0; i < TOKEN_LOADS; ++i)
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane)
        of_token[i][plane] = load_word(a.tokens + plane * a.m + min(token + 128 * i + thread, a.m - 1));
  }

  DEVICE u32 token_word(int plane, int index) const {
    return base + TOKENS_AT + ((warp / 4 * PLANES + plane) * TOKENS + index) * 4;
  }

  DEVICE void share_token_scales() const {
    if (PLANES && PERSISTENT && !SLOTS) sync_warpgroup(warp / 4);  // a slower warp may still read the last tile's
#pragma unroll
    for (int i = 0; i < TOKEN_LOADS; ++i)
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane)
        if (128 * i + thread < TOKENS) store_shared(token_word(plane, 128 * i + thread), of_token[i][plane]);
    if (PLANES) sync_warpgroup(warp / 4);
  }

  // An upright thread has too many channels to keep their biases, so its sums start from them.
  DEVICE void start_from_bias(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i)
      sums[i] = to_float(a.bias[min(channel + offset_of(i / 4).y + lane % 4 * 2 + i % 2, a.n - 1)]);
  }

  // An octet's four results, as a pair of tokens for each of the two channels. For INT8 nothing is fused
  // into a multiply-add, so that the results are the reference's to the last bit.
  DEVICE uint2 results(const Sum* sums, int octet) const {
    if (UPRIGHT) return {to_half2(sums[0], sums[1]), to_half2(sums[2], sums[3])};  // a pair of channels a token
    u32 pair[2][3];
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      const uint2 words = shared_pair(token_word(plane, 8 * octet + lane % 4 * 2));
      pair[0][plane] = words.x, pair[1][plane] = words.y;
    }
    float y[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 *w = of_channel[i / 2], *x = pair[i % 2];
      y[i] = ZEROS ? float(int(bits_of(sums[i]) - x[1] * w[2] - w[1] * x[2])) : float(sums[i]);
      const float added = !GROUPED && a.bias ? to_float(bias[i / 2]) : 0.f;
      if (PLANES) y[i] = __fmul_rn(y[i], __uint_as_float(x[0]));
      if (INT8) y[i] = __fadd_rn(__fmul_rn(y[i], __uint_as_float(w[0])), added);
      else if (PLANES) y[i] = fmaf(y[i], __uint_as_float(w[0]), added);
      else if (!GROUPED) y[i] += added;
    }
    return {to_half2(y[0], y[1]), to_half2(y[2], y[3])};
  }

  // After the transpose a quad holds one token's 16 channels, and a swap gives each lane four in a row.
  DEVICE void store_octet(const Sum* sums, int octet) const {
    const uint2 y = results(sums, octet);
    const int pitch = (a.n + 7) & ~7;
    if (UPRIGHT) {
      const int row = token + offset_of(octet).x + lane / 4, column = channel + offset_of(octet).y + lane % 4 * 2;
      u32* out = reinterpret_cast<u32*>(a.out + u64(row) * pitch + column);
      if (row < end && column < pitch) out[0] = y.x;
      if (row + 8 < end && column < pitch) out[4 * pitch] = y.y;
      return;
    }
    const u32 upper = transposed(y.x), lower = transposed(y.y);
    const bool odd = lane % 2;
    const u32 swapped = __shfl_xor_sync(ALL, odd ? upper : lower, 1);
    const int row = token + 8 * octet + lane / 4, column = channel + 8 * odd + (lane & 2) * 2;
    const uint2 four = odd ? uint2{swapped, lower} : uint2{upper, swapped};
    if (row < end && column < pitch) *reinterpret_cast<uint2*>(a.out + u64(row) * pitch + column) = four;
  }

  DEVICE void store_direct(const Sums& sums) const {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) store_octet(sums + 4 * octet, octet);
  }

  // Sends each unit to the block that owns it, then adds this block's own in the order of the senders.
  DEVICE void add_and_store(const Sums& sums, const Pipeline& ring, const TileScheduler& tiles) const {
    const u32 inbox = base + INBOX_AT + lane * 16, first = warp * OCTETS;
    if (INBOX_IN_RING) sync_cluster();
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const Sum* s = sums + 4 * octet;
      const u32 unit = first + octet, to = inbox + (unit / SPLIT * SPLIT + tiles.split) * 512;
      const uint4 bits = {bits_of(s[0]), bits_of(s[1]), bits_of(s[2]), bits_of(s[3])};
      send_quad(to, bits, ring.inbox_full(), unit % SPLIT);
    }
    wait_barrier(ring.inbox_full(), 0);
#pragma unroll 4
    for (int octet = (tiles.split + SPLIT - first % SPLIT) % SPLIT; octet < OCTETS; octet += SPLIT) {
      Sum total[4] = {};
#pragma unroll
      for (int sender = 0; sender < SPLIT; ++sender) {
        const uint4 part = shared_quad(inbox + (first + octet - tiles.split + sender) * 512);
        add_bits(total[0], part.x), add_bits(total[1], part.y), add_bits(total[2], part.z), add_bits(total[3], part.w);
      }
      store_octet(total, octet);
    }
  }

  DEVICE void stage(const Sums& sums, StagedResults& staged) const {
    staged.token = token, staged.end = end, staged.channel = channel;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      staged.y[octet] = results(sums + 4 * octet, octet);
      if (!DEFERRED && (octet % 8 == 7 || octet == OCTETS - 1)) staged.store(octet / 8, octet / 8 + 1);
    }
  }
};
