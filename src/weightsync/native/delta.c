// Codes the changes to one chunk, taken as 16-bit words whatever their dtype.
//
// A training step changes a float with a chance that halves with each step of its exponent. So each
// old word has a weight, and the gap before a change is the sum of the weights that were passed.
// Measured so, gaps are exponential, and their code also says which word was hit. The change itself
// is a signed count of steps between bit patterns.
//
// A delta is: the exponent's shift, the exponent at which weights reach 1, the number of changes
// (3 bytes), and the coder's output.
#include "range_coder.h"

enum { HEADER = 5, LEVELS = 13, HALVINGS = 8, MAX_SCALE = 22, CONTEXTS = 12, SLACK = 4096 };

struct model {
  int shift, top;
  uint64_t mean;  // of recent gaps, times 16
  int last_sign;
  struct odds sign[2], longer[CONTEXTS][16], digit[16][16];
};

INLINE int clamp(int value, int highest) {
  return value < 0 ? 0 : value > highest ? highest : value;
}

INLINE int depth_of(const struct model *m, uint16_t old) {
  return m->top - ((old & 0x7FFF) >> m->shift);
}

INLINE uint32_t weight_of(const struct model *m, uint16_t old) {
  return 1u << clamp(depth_of(m, old), LEVELS);
}

// The weights of 16 words: those at even places, and those at odd ones.
INLINE void weigh(const struct model *m, const word *old, int64_t left, i32x8 *even, i32x8 *odd) {
  u16x16 words = {};
  if (__builtin_expect(left >= 16, 1))
    words = *(const u16x16 *)old;
  else
    for (int n = 0; n < left; n++) words[n] = old[n];
  u16x16 exponents = (words & 0x7FFF) >> (uint16_t)m->shift;
  u16x16 depths = __builtin_elementwise_sub_sat((u16x16){} + (uint16_t)m->top, exponents);
  i32x8 levels = (i32x8)__builtin_elementwise_min(depths, (u16x16){} + (uint16_t)LEVELS);
  *even = 1 << (levels & 0xFFFF), *odd = 1 << (levels >> 16);
}

INLINE void start(struct model *m, const word *old, int64_t words, int64_t changes) {
  uint64_t sampled = 0, count = 0;
  for (int64_t at = 0; at < words; at += 2039, count++) sampled += weight_of(m, old[at]);
  m->mean = 16 * sampled * words / count / changes, m->last_sign = 0;
  m->sign[0] = m->sign[1] = (struct odds){16384, 30};
  for (int n = 0; n < 16; n++) {
    for (int context = 0; context < CONTEXTS; context++)
      m->longer[context][n] = (struct odds){context < 3 ? 31000 : 16384, context < 3 ? 14 : 0};
    for (int place = 0; place < 16; place++) m->digit[n][place] = (struct odds){16384, 6};
  }
}

// The chance of no change halves over each 2^scale of weight.
INLINE int scale_of(const struct model *m) {
  return clamp(63 - __builtin_clzll(m->mean >> 4 | 1), MAX_SCALE);
}

// That chance after `gap`, out of 2^(scale + HALVINGS). What is left at the end means "further".
INLINE uint64_t survival(uint64_t gap, int scale) {
  uint64_t half = 1ULL << scale, halvings = gap >> scale;
  return halvings >= HALVINGS ? half : (2 * half - gap % half) << (HALVINGS - 1 - halvings);
}

INLINE void note_gap(struct model *m, uint64_t gap) { m->mean += gap - (m->mean >> 4); }

INLINE int context_of(const struct model *m, uint16_t old) {
  return clamp(depth_of(m, old) - LEVELS + 5, CONTEXTS - 1);
}

// Puts sign-and-magnitude patterns in the order of their values. It is its own inverse.
INLINE uint16_t ordered(uint16_t bits) { return bits ^ ((int16_t)bits >> 15 & 0x7FFF); }

INLINE float log2_of(float x) {
  uint32_t bits = __builtin_bit_cast(uint32_t, x);
  float fraction = (bits & 0x7FFFFF) / 8388608.f;
  return (int)(bits >> 23) - 127 + fraction + 0.346f * fraction * (1 - fraction);
}

// The `top` under which these changes are likeliest. With 0, all weights are 1.
static int best_top(int shift, const word *old, int64_t words, const uint32_t *places, int64_t n) {
  float all[256] = {}, changed[256] = {}, least = 1e30f;
  int64_t step = words / 2048 | 1, skip = n / 1024 + 1;
  int best = 0, lowest = 255, highest = 0;
  for (int64_t at = 0; at < words; at += step) all[(old[at] & 0x7FFF) >> shift] += step;
  for (int64_t at = 0; at < n; at += skip) changed[(old[places[at]] & 0x7FFF) >> shift] += skip;
  for (int e = 0; e < 256; e++) {
    all[e] = all[e] < changed[e] ? changed[e] : all[e];
    if (all[e]) lowest = e < lowest ? e : lowest, highest = e;
  }
  for (int top = 0; top <= highest + LEVELS && top < 256; top += top ? 1 : lowest + 1) {
    float total = 0, cost = 0;
    for (int e = lowest; e <= highest; e++) total += all[e] * (1 << clamp(top - e, LEVELS));
    for (int e = lowest; e <= highest; e++) {
      if (!all[e]) continue;
      float x = 1.2f * n / total * (1 << clamp(top - e, LEVELS)), hit = x + x * x / 2;
      cost += 1.4427f * x * (all[e] - changed[e]) - changed[e] * log2_of(hit / (1 + hit));
    }
    if (cost < least) least = cost, best = top;
  }
  return best;
}

// Returns their count, or more than `limit`. `places` has room for 32 more than that.
static int64_t find_changes(const word *old, const word *new, int64_t words, uint32_t *places,
                            int64_t limit) {
  typedef VECTOR(uint16_t, 32) u16x32;
  typedef _Bool flags __attribute__((ext_vector_type(32)));
  int64_t count = 0, at = 0;
  for (; at + 32 <= words && count <= limit; at += 32) {
    u16x32 before = *(const u16x32 *)(old + at), after = *(const u16x32 *)(new + at);
    uint64_t mask = __builtin_bit_cast(uint32_t, __builtin_convertvector(before != after, flags));
    uint32_t *place = places + count;
    count += __builtin_popcountll(mask);
    do {  // two at a time, changed or not, because a wrong guess costs the CPU more
      *place++ = at + __builtin_ctzll(mask | 1ULL << 32), mask &= mask - 1;
      *place++ = at + __builtin_ctzll(mask | 1ULL << 32), mask &= mask - 1;
    } while (mask);
  }
  for (; at < words && count <= limit; at++)
    if (old[at] != new[at]) places[count++] = at;
  return count;
}

INLINE uint64_t weight_between(const struct model *m, const word *old, int64_t words, int64_t at,
                               int64_t stop) {
  i32x8 even, odd, sum = {}, lanes = {0, 2, 4, 6, 8, 10, 12, 14};
  for (; at + 16 <= stop; at += 16) weigh(m, old + at, 16, &even, &odd), sum += even + odd;
  weigh(m, old + at, words - at, &even, &odd);
  sum += (even & (lanes < (int)(stop - at))) + (odd & (lanes + 1 < (int)(stop - at)));
  return __builtin_reduce_add((u32x8)sum);
}

// For up to 2^19 words. `out` has room for them and SLACK bytes. Returns the delta's size, or 0 if
// there are no changes, more than `limit`, or if the words themselves are smaller.
int64_t encode(const word *old, const word *new, int64_t words, int64_t shift, uint32_t *places,
               int64_t limit, uint8_t *out) {
  int64_t changes = find_changes(old, new, words, places, limit), at = 0;
  if (!changes || changes > limit) return 0;
  struct model m;
  m.shift = shift, m.top = best_top(shift, old, words, places, changes);
  start(&m, old, words, changes);
  out[0] = shift, out[1] = m.top, out[2] = changes, out[3] = changes >> 8, out[4] = changes >> 16;
  struct writer w = {out + HEADER, 0, ~0ULL};
  for (int64_t n = 0; n < changes; n++) {
    int64_t place = places[n];
    uint64_t gap = weight_between(&m, old, words, at, place), weight = weight_of(&m, old[place]);
    uint64_t rest = gap;
    int scale = scale_of(&m);
    for (; rest >> scale >= HALVINGS; scale += scale < MAX_SCALE) {
      write_span(&w, 0, w.range >> (scale + HALVINGS) << scale);
      rest -= (uint64_t)HALVINGS << scale;
    }
    uint64_t unit = w.range >> (scale + HALVINGS), after = survival(rest + weight, scale);
    write_span(&w, unit * after, unit * (survival(rest, scale) - after));
    note_gap(&m, gap + weight / 3);

    int step = (int16_t)(ordered(new[place]) - ordered(old[place])), size = step < 0 ? -step : step;
    int digits = 31 - __builtin_clz(size), context = context_of(&m, old[place]);
    write_bit(&w, &m.sign[m.last_sign], step < 0), m.last_sign = step < 0;
    for (int d = 0; d <= digits && d < 15; d++) write_bit(&w, &m.longer[context][d], d < digits);
    for (int d = digits; d--;) write_bit(&w, &m.digit[digits][d], size >> d & 1);
    at = place + 1;
    if (w.at - out >= 2 * words) return 0;
  }
  int64_t size = finish(&w) - out;
  return size < 2 * words ? size : 0;
}

// The word, from `at` on, whose weight covers `point`, and the weight before it.
INLINE int64_t word_at(const struct model *m, const word *old, int64_t words, int64_t at,
                       uint64_t point, uint64_t *before) {
  i32x8 even, odd, zero = {};
  uint64_t passed = 0;
  for (;; at += 16) {
    if (at >= words) return words;
    weigh(m, old + at, words - at, &even, &odd);
    uint64_t next = passed + __builtin_reduce_add(even + odd);
    if (next > point) break;
    passed = next;
  }
  i32x8 sums = even + odd;
  sums += __builtin_shufflevector(zero, sums, 0, 8, 9, 10, 0, 12, 13, 14);
  sums += __builtin_shufflevector(zero, sums, 0, 0, 8, 9, 0, 0, 12, 13);
  sums += __builtin_shufflevector(zero, sums, 0, 0, 0, 0, 11, 11, 11, 11);
  int rest = point - passed;
  i32x8 evens_passed = sums - odd <= rest, odds_passed = sums <= rest;
  // One sum carries both the weight, which is under 2^18, and the count.
  int both = __builtin_reduce_add(((even | 1 << 20) & evens_passed) + ((odd | 1 << 20) & odds_passed));
  *before = passed + (both & 0xFFFFF);
  return at + (both >> 20);
}

// An undo list has, for each change, the words skipped (in bytes that add up, with 255 for "and
// more") and the old word.
INLINE uint8_t *note_undo(uint8_t *undo, int64_t skipped, uint16_t old) {
  for (; skipped >= 255; skipped -= 255) *undo++ = 255;
  undo[0] = skipped, *(word *)(undo + 1) = old;
  return undo + 3;
}

// Changes `data` in place, and writes an undo list of under 4 bytes a word. A delta that makes no
// sense is applied only as far as it does, and the caller's checksum then says so.
int64_t apply(word *data, int64_t words, const uint8_t *delta, int64_t size, uint8_t *undo) {
  if (size < HEADER || !words || (delta[0] != 7 && delta[0] != 10)) return 0;
  int64_t changes = delta[2] | delta[3] << 8 | delta[4] << 16, at = 0;
  if (!changes) return 0;
  struct model m;
  m.shift = delta[0], m.top = delta[1];
  start(&m, data, words, changes);
  struct reader r = open_reader(delta + HEADER, delta + size);
  uint8_t *noted = undo;
  while (changes--) {
    uint64_t skipped = 0, unit, value, gap = 0;
    int scale = scale_of(&m);
    for (;; scale += scale < MAX_SCALE) {
      unit = r.range >> (scale + HALVINGS), value = r.value / unit;
      if (value >> scale || skipped >> 32) break;
      read_span(&r, 0, unit << scale);
      skipped += (uint64_t)HALVINGS << scale;
    }
    if (skipped >> 32 || value >> (scale + HALVINGS)) break;
    int left = 63 - __builtin_clzll(value >> scale);
    uint64_t rest = ((uint64_t)(HALVINGS + 1 - left) << scale) - 1 - (value >> left);
    int64_t place = word_at(&m, data, words, at, skipped + rest, &gap);
    if (place >= words || gap < skipped) break;
    uint16_t old = data[place];
    uint64_t weight = weight_of(&m, old), after = survival(gap - skipped + weight, scale);
    read_span(&r, unit * after, unit * (survival(gap - skipped, scale) - after));
    note_gap(&m, gap + weight / 3);

    int sign = m.last_sign = read_bit(&r, &m.sign[m.last_sign]);
    int digits = 0, step = 1, context = context_of(&m, old);
    while (digits < 15 && read_bit(&r, &m.longer[context][digits])) digits++;
    for (int d = digits; d--;) step = 2 * step + read_bit(&r, &m.digit[digits][d]);
    noted = note_undo(noted, place - at, old);
    data[place] = ordered(ordered(old) + ((step ^ -sign) + sign));
    at = place + 1;
  }
  return noted - undo;
}

// Only for a list that apply() wrote about these words.
void undo(word *data, const uint8_t *list, int64_t size) {
  for (const uint8_t *end = list + size; list < end; list += 3) {
    for (; *list == 255; list++) data += 255;
    data += *list;
    *data++ = *(const word *)(list + 1);
  }
}
