// Vectors that the compiler maps onto SSE2, AVX2 or NEON. They may lie at any address.
#include <stdint.h>

#define VECTOR(type, lanes) \
  __attribute__((vector_size(sizeof(type) * lanes), aligned(1), may_alias)) type
#define INLINE static inline __attribute__((always_inline))

typedef VECTOR(uint16_t, 16) u16x16;
typedef VECTOR(int16_t, 16) i16x16;
typedef VECTOR(uint32_t, 8) u32x8;
typedef VECTOR(int32_t, 8) i32x8;
typedef VECTOR(uint64_t, 4) u64x4;
typedef __attribute__((aligned(1), may_alias)) uint16_t word;
