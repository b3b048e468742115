// A range coder with 64 bits of state. Its range stays at 2^56 or more.
#include "vectors.h"

// The chance of a 0, out of 2^15. It learns fast at first, since each chunk starts afresh.
struct odds {
  uint16_t zero, seen;
};

INLINE void learn(struct odds *odds, int bit) {
  int rate = 31 - __builtin_clz(odds->seen + 2), goal = bit ? 64 : 32704;
  odds->zero += (goal - odds->zero) >> rate;
  odds->seen += odds->seen < 126;
}

struct writer {
  uint8_t *at;
  uint64_t low, range;
};

INLINE void write_span(struct writer *w, uint64_t start, uint64_t size) {
  if (__builtin_add_overflow(w->low, start, &w->low))
    for (uint8_t *carry = w->at - 1; ++*carry == 0;) carry--;
  uint64_t top = __builtin_bswap64(w->low);
  int shift = __builtin_clzll(size) & 56;
  __builtin_memcpy(w->at, &top, 8);
  w->at += shift / 8, w->low <<= shift, w->range = size << shift;
}

INLINE void write_bit(struct writer *w, struct odds *odds, int bit) {
  uint64_t split = (w->range >> 15) * odds->zero;
  write_span(w, bit ? split : 0, bit ? w->range - split : split);
  learn(odds, bit);
}

// Two more bytes are enough to name a point within the range, whatever is read after them.
INLINE uint8_t *finish(struct writer *w) {
  write_span(w, 1ULL << 48, 1ULL << 40);
  return w->at;
}

struct reader {
  const uint8_t *at, *end;  // zeros are read past the end
  uint64_t value, range;
};

INLINE uint64_t peek(const struct reader *r) {
  uint64_t next = 0;
  if (__builtin_expect(r->end - r->at >= 8, 1))
    __builtin_memcpy(&next, r->at, 8);
  else
    for (int n = 0; n < r->end - r->at; n++) next |= (uint64_t)r->at[n] << 8 * n;
  return __builtin_bswap64(next);
}

INLINE struct reader open_reader(const uint8_t *start, const uint8_t *end) {
  struct reader r = {start, end, 0, ~0ULL};
  r.value = peek(&r), r.at += 8;
  return r;
}

INLINE void read_span(struct reader *r, uint64_t start, uint64_t size) {
  int shift = __builtin_clzll(size) & 56;
  r->value = (r->value - start) << shift | peek(r) >> 1 >> (63 - shift);
  r->at += shift / 8, r->range = size << shift;
}

INLINE int read_bit(struct reader *r, struct odds *odds) {
  uint64_t split = (r->range >> 15) * odds->zero;
  int bit = r->value >= split;
  read_span(r, split & -(uint64_t)bit, __builtin_unpredictable(bit) ? r->range - split : split);
  learn(odds, bit);
  return bit;
}
