// NH, the first layer of UMAC (RFC 4418), twice over with shifted keys. Two blocks of one length
// give the same pair of sums with a chance of 2^-64, unless they were chosen with the key in hand.
#include "vectors.h"

enum { BLOCK = 4096, SHIFT = 32 };

INLINE u64x4 products(u32x8 values) {
  u64x4 pairs = (u64x4)values;
  return (pairs & 0xFFFFFFFF) * (pairs >> 32);
}

// `key` has BLOCK + SHIFT bytes. Writes two sums for each block, and returns their size in bytes.
int64_t block_sums(const uint8_t *data, int64_t size, const uint8_t *key, uint64_t *sums) {
  int64_t count = 0;
  for (int64_t start = 0; start < size; start += BLOCK) {
    int64_t length = size - start < BLOCK ? size - start : BLOCK;
    u64x4 first = {}, second = {};
    for (int64_t at = 0; at < length; at += 32) {
      u32x8 values = {};
      if (__builtin_expect(at + 32 <= length, 1))
        values = *(const u32x8 *)(data + start + at);
      else
        for (int64_t n = 0; n < length - at; n++)
          values[n / 4] |= (uint32_t)data[start + at + n] << n % 4 * 8;
      first += products(values + *(const u32x8 *)(key + at));
      second += products(values + *(const u32x8 *)(key + at + SHIFT));
    }
    sums[count++] = __builtin_reduce_add(first);
    sums[count++] = __builtin_reduce_add(second);
  }
  return 8 * count;
}
