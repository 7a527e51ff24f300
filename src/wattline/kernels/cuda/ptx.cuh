// Hopper's instructions, one thin function each. NVRTC has no CUDA headers, so nothing here needs one.
// From config.h: HALF, the 16-bit type's name in PTX, and BF16.
#pragma once
#include "config.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__

constexpr u32 ALL = 0xffffffff;  // lanes

struct alignas(64) TensorMap { u64 opaque[16]; };

// ---- 16-bit floats, kept as their bits ----

DEVICE float to_float(u32 bits) {
  if (BF16) return __uint_as_float(bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}

DEVICE u32 to_half2(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#define PAIRWISE(name, op)                                              \
  DEVICE u32 name(u32 a, u32 b) {                                       \
    u32 pair;                                                           \
    asm(op "." HALF "x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));    \
    return pair;                                                        \
  }
PAIRWISE(multiply_pairs, "mul.rn")
PAIRWISE(max_pairs, "max.NaN")
PAIRWISE(min_pairs, "min.NaN")

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

DEVICE float reciprocal(float value) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

// (bits & mask) | fill. The compiler would spend two instructions on two constants.
DEVICE u32 mask_and_fill(u32 bits, u32 mask, u32 fill) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(fill));
  return result;
}

// ---- PDL: a kernel starts while the one before it runs, and waits only where it needs its results ----

DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

DEVICE u32 clocks() {
  u32 count;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
  return count;
}

// ---- Barriers. Shared memory is addressed by 32-bit offsets. ----

DEVICE u32 in_block(u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void sync_warpgroup(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// A warpgroup waits for its turn, which the one before it passes on.
DEVICE void take_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(group + 8) : "memory"); }
DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(group + 8) : "memory"); }
DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

DEVICE void wait_barrier(u32 barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred done;\nAGAIN:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;\n}" ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE bool has_passed(u32 barrier) {
  u32 passed;
  asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(passed) : "r"(barrier) : "memory");
  return passed;
}

DEVICE bool elected() {
  u32 chosen;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(chosen));
  return chosen;
}

// ---- TMA ----

DEVICE u64 cache_policy(bool used_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return used_once ? first : normal;
}

#define BULK_LOAD(shape) "cp.async.bulk" shape ".shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(BULK_LOAD("") ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

DEVICE void load_bytes_multicast(u32 to, const void* from, u32 bytes, u32 barrier, u16 blocks, u64 policy) {
  asm volatile(BULK_LOAD("") ".multicast::cluster.L2::cache_hint [%0], [%1], %2, [%3], %4, %5;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(blocks), "l"(policy) : "memory");
}

DEVICE void tma_load(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile(BULK_LOAD(".tensor.2d") " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

DEVICE void tma_load_multicast(u32 to, const TensorMap& map, int column, int row, u32 barrier, u16 blocks) {
  asm volatile(BULK_LOAD(".tensor.2d") ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks) : "memory");
}

DEVICE void tma_store(const TensorMap& map, int column, int row, u32 from, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;"
               ::"l"(&map), "r"(column), "r"(row), "r"(from), "l"(policy) : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void prefetch_bytes(const u8* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Loads and stores. They are volatile so that they stay where their latency is hidden. ----

DEVICE u32 load_word(const u32* from) {
  u32 word;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

DEVICE u32 load_half(const u16* from) {
  u32 bits;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  return bits;
}

// From L2. Before pdl_wait, L1 may still hold what an earlier kernel read at this address.
DEVICE u32 load_fresh(const u32* from) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

DEVICE uint2 load_fresh_pair(const uint2* from) {
  uint2 v;
  asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from) : "memory");
  return v;
}

DEVICE u32 shared_word(u32 from) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

DEVICE uint2 shared_pair(u32 from) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
  return v;
}

DEVICE uint4 shared_quad(u32 from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(from) : "memory");
  return v;
}

// Four 8 × 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE uint4 shared_matrices(u32 from) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(from) : "memory");
  return v;
}

DEVICE void store_shared(u32 to, u32 word) { asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory"); }

// Additions that L2 makes, to pairs of 16-bit floats. Nothing waits for them.
#define ADD_PAIRS(vector) "red.global.add.noftz" vector "." HALF "x2 [%0], "
DEVICE void add_pairs(u16* to, u32 v) { asm volatile(ADD_PAIRS("") "%1;" ::"l"(to), "r"(v) : "memory"); }
DEVICE void add_pairs(u16* to, uint2 v) {
  asm volatile(ADD_PAIRS(".v2") "{%1, %2};" ::"l"(to), "r"(v.x), "r"(v.y) : "memory");
}
DEVICE void add_pairs(u16* to, uint4 v) {
  asm volatile(ADD_PAIRS(".v4") "{%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

DEVICE void send_quad(u32 to, uint4 v, u32 barrier, u32 rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(in_block(to, rank)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(in_block(barrier, rank))
               : "memory");
}

// Four 8 × 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
#define STORE_MATRICES(name, how)                                                                      \
  DEVICE void name(u32 to, uint2 first, uint2 second) {                                                \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};"             \
                 ::"r"(to), "r"(first.x), "r"(first.y), "r"(second.x), "r"(second.y) : "memory");      \
  }
STORE_MATRICES(store_matrices, "")
STORE_MATRICES(store_transposed, ".trans")

DEVICE u32 transposed(u32 pair) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// ---- Tensor cores ----

// Rows of 128 swizzled bytes, in groups of eight that lie 1024 bytes apart. Adding 2 moves 32 bytes along the rows.
DEVICE u64 smem_descriptor(u32 address) { return 1ull << 62 | 64ull << 32 | (1u << 16 | (address & 0x3FFFF) >> 4); }

// One warp's 16 × 8 × 16. Its left operand and its sums lie in the registers as a wgmma's do.
DEVICE void mma(float (&sums)[4], const u32 (&left)[4], uint2 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right.x), "r"(right.y));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
