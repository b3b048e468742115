// Copies floats, and looks for NaN and Inf on the way.
#include "vectors.h"

typedef uint16_t aligned_u16x16 __attribute__((vector_size(32), may_alias));

struct block {
  word *target;  // on a 32-byte boundary
  const word *source;
  uint64_t words;
  uint64_t exponents;  // the exponent bits in 32 bits of floats, which are all set in NaN and Inf
  uint64_t non_finite;  // the result
};

static void copy_block(struct block *block) {
  word *target = block->target;
  const word *source = block->source;
  u16x16 mask = (u16x16)((u32x8){} + (uint32_t)block->exponents), highest = {};
  uint64_t at = 0, words = block->words;
  for (; at + 16 <= words; at += 16) {
    u16x16 values = *(const u16x16 *)(source + at);
    __builtin_nontemporal_store(values, (aligned_u16x16 *)(target + at));
    highest = __builtin_elementwise_max(highest, values & mask);
  }
  int found = __builtin_reduce_or((highest == mask) & (mask != 0)) != 0;
  for (; at < words; at++) {
    uint16_t bits = block->exponents >> at % 2 * 16;
    target[at] = source[at];
    found |= bits && (source[at] & bits) == bits;
  }
  block->non_finite = found;
}

// Any number of threads may share `next`.
void copy_blocks(struct block *blocks, uint64_t count, uint64_t *next) {
  for (uint64_t n; (n = __atomic_fetch_add(next, 1, __ATOMIC_SEQ_CST)) < count;)
    copy_block(blocks + n);
}
