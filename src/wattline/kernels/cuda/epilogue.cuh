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

// A warpgroup keeps words about its tile's rows in shared memory: the PLANES of inputs.cu, and then their owners.
constexpr int ROW_WORDS = PLANES + SUMMED;
DEVICE u32 row_word(u32 base, int warp, int plane, int index) {
  return base + TOKENS_AT + ((warp / 4 * ROW_WORDS + plane) * TOKENS + index) * 4;
}

// Split-K sends no sums before the other blocks have set up their barriers, and have left any ring that is their inbox.
DEVICE void wait_for_inboxes() {
  if (INBOX_IN_RING) arrive_in_cluster();
  wait_for_cluster();
}

// A tile's results. They go in rounds of 64 by 64 to a staging buffer, which TMA drains in boxes of 32 tokens. Where
// registers allow, that is DEFERRED until the next tile is being multiplied.
struct StagedResults {
  const Arguments& a;
  const u32 base;
  const int warp;
  int slot = 0, token = 0, end = 0, channel = 0, tile_token = 0;
  uint2 y[OCTETS] = {};

  // TMA cannot scatter, so eight threads take each row. A round starts where its warpgroup's first warp does.
  DEVICE void add_to_owners(u32 buffer, int2 at, int rows) const {
    (UPRIGHT ? at.x : at.y) -= warp % 4 * 16;
    const int chunk = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < rows; i += 16) {
      const int row = i + threadIdx.x % 128 / 8;
      const u64 owner = shared_word(row_word(base, warp, PLANES, at.x - tile_token + row));
      const uint4 eight = shared_quad(buffer + row * 128 + (chunk ^ row % 8) * 16);
      if (at.x + row < end && at.y < a.n) add_pairs(a.out + owner * a.n + at.y + chunk * 8, eight);
    }
  }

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
      if (!SUMMED && threadIdx.x % 128 == 0) tma_store_wait<SLOTS ? SLOTS - 1 : 0>();
      sync_warpgroup(group);
#pragma unroll
      for (int i = 0; i < count; i += 2)
        if (UPRIGHT) store_matrices(buffer + (own ^ i * 16), y[first + i], y[first + i + 1]);
        else store_transposed(buffer + i * 1024 + own, y[first + i], y[first + i + 1]);
      if (!SUMMED) fence_proxy_async();
      sync_warpgroup(group);
      if (SUMMED) add_to_owners(buffer, at, 8 * count);
      else if (threadIdx.x % 128 == 0) {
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
  const int tile_token, end;  // the tile's first token, and one past its last
  const int token, channel;   // this warp's first of each
  u32 of_channel[2][3], of_token[TOKEN_LOADS][4], bias[2];

  DEVICE Epilogue(const Arguments& a, u32 base, int warp, const Tile& tile)
      : a(a), base(base), warp(warp), tile_token(tile.token), end(tile.end),
        token(tile.token + (UPRIGHT ? warp * 16 : 0)), channel(tile.row * 64 + (UPRIGHT ? 0 : warp * 16)) {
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
      for (int plane = 0; plane < ROW_WORDS; ++plane) {
        const u32* words = plane < PLANES ? a.tokens + plane * a.m : a.owners;
        of_token[i][plane] = load_word(words + min(tile_token + 128 * i + thread, a.m - 1));
      }
  }

  DEVICE u32 token_word(int plane, int index) const { return row_word(base, warp, plane, index); }

  DEVICE void share_row_words() const {
    // A slower warp may still read the last tile's.
    if (PERSISTENT && (SUMMED || (PLANES && !SLOTS))) sync_warpgroup(warp / 4);
#pragma unroll
    for (int i = 0; i < TOKEN_LOADS; ++i)
#pragma unroll
      for (int plane = 0; plane < ROW_WORDS; ++plane)
        if (128 * i + thread < TOKENS) store_shared(token_word(plane, 128 * i + thread), of_token[i][plane]);
    if (ROW_WORDS) sync_warpgroup(warp / 4);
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

  template <class Pairs> DEVICE void put(int row, int column, Pairs pairs) const {
    const int pitch = (a.n + 7) & ~7;
    if (row >= end || column >= pitch) return;
    if (SUMMED) add_pairs(a.out + u64(shared_word(token_word(PLANES, row - tile_token))) * pitch + column, pairs);
    else *reinterpret_cast<Pairs*>(a.out + u64(row) * pitch + column) = pairs;
  }

  // After the transpose a quad holds one token's 16 channels, and a swap gives each lane four in a row.
  DEVICE void store_octet(const Sum* sums, int octet) const {
    const uint2 y = results(sums, octet);
    if (UPRIGHT) {
      const int row = token + offset_of(octet).x + lane / 4, column = channel + offset_of(octet).y + lane % 4 * 2;
      put(row, column, y.x), put(row + 8, column, y.y);
      return;
    }
    const u32 upper = transposed(y.x), lower = transposed(y.y);
    const bool odd = lane % 2;
    const u32 swapped = __shfl_xor_sync(ALL, odd ? upper : lower, 1);
    const int row = token + 8 * octet + lane / 4, column = channel + 8 * odd + (lane & 2) * 2;
    put(row, column, odd ? uint2{swapped, lower} : uint2{upper, swapped});
  }

  DEVICE void store_direct(const Sums& sums) const {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) store_octet(sums + 4 * octet, octet);
  }

  // Sends each unit to the block that owns it, then adds this block's own in the order of the senders.
  DEVICE void add_and_store(const Sums& sums, const Pipeline& ring, const TileScheduler& tiles) const {
    const u32 inbox = base + INBOX_AT + lane * 16, first = warp * OCTETS;
    wait_for_inboxes();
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
    staged.token = token, staged.end = end, staged.channel = channel, staged.tile_token = tile_token;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      staged.y[octet] = results(sums + 4 * octet, octet);
      if (!DEFERRED && (octet % 8 == 7 || octet == OCTETS - 1)) staged.store(octet / 8, octet / 8 + 1);
    }
  }
};
