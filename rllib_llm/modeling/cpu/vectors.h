#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

static inline long min(long a, long b) { return a < b ? a : b; }
