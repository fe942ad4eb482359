// Attention for one new token per row. In torch it takes twenty calls, each too small to pay off.

#include <omp.h>

#include "vectors.h"

#pragma omp declare simd notinbranch // glibc has vector versions
float expf(float) __attribute__((const));

typedef int places __attribute__((vector_size(4 * LANES)));

enum { CHUNK = 64, CHUNK_VECTORS = CHUNK / LANES }; // a head's size is a multiple of it

// Writes up to LANES - 1 numbers past the last score.
static inline void score(const float *query, const float *keys, long count, long size,
                         float *scores) {
  places even;
  for (int lane = 0; lane < LANES; lane++)
    even[lane] = 2 * lane;
  for (long first = 0; first < count; first += LANES) {
    vector sums[LANES] = {0};
    for (long i = 0; i < size; i += CHUNK)
      for (int k = 0; k < LANES; k++) {
        const vector *key = (const vector *)(keys + min(first + k, count - 1) * size + i);
        for (int v = 0; v < CHUNK_VECTORS; v++)
          sums[k] += ((const vector *)(query + i))[v] * key[v];
      }
    // Adding neighbours, again and again, leaves each key's total in a lane of its own.
#pragma GCC unroll 4
    for (int left = LANES / 2; left; left /= 2)
      for (int k = 0; k < left; k++)
        sums[k] = __builtin_shuffle(sums[2 * k], sums[2 * k + 1], even) +
                  __builtin_shuffle(sums[2 * k], sums[2 * k + 1], even + 1);
    *(vector *)(scores + first) = sums[0];
  }
}

// Turns scores into weights, and returns their sum.
static inline float exponentiate(float *scores, long count, float scale) {
  float top = scores[0], total = 0;
#pragma omp simd reduction(max : top)
  for (long k = 0; k < count; k++)
    top = scores[k] > top ? scores[k] : top;
#pragma omp simd reduction(+ : total)
  for (long k = 0; k < count; k++)
    total += scores[k] = expf((scores[k] - top) * scale);
  return total;
}

static inline void add_values(const float *weights, const float *values, long count, long size,
                              vector *sums) {
  for (long k = 0; k < count; k++)
    for (int v = 0; v < CHUNK_VECTORS; v++)
      sums[v] += weights[k] * ((const vector *)(values + k * size))[v];
}

// Queries and `out` are [rows, heads, size], contexts [lines, key heads, context capacity, size]
// and replies [lines, key heads, width, reply capacity, size]. `scratch` has `room` per thread.
void attend(const float *queries, const float *context_keys, const float *context_values,
            const float *reply_keys, const float *reply_values, const long *seats,
            const long *context_lengths, float *out, float *scratch, long room, long rows,
            long heads, long key_heads, long size, long width, long context_capacity,
            long reply_capacity, long reply_length, float scale, int threads) {
  long group = heads / key_heads;
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
  for (long key_head = 0; key_head < key_heads; key_head++)
    for (long row = 0; row < rows; row++) {
      long line = seats[row] / width, shared = context_lengths[line];
      long owner = line * key_heads + key_head, context = owner * context_capacity * size;
      long reply = (owner * width + seats[row] % width) * reply_capacity * size;
      float *scores = scratch + omp_get_thread_num() * room;
      for (long head = key_head * group; head < (key_head + 1) * group; head++) {
        long own = (row * heads + head) * size;
        score(queries + own, context_keys + context, shared, size, scores);
        score(queries + own, reply_keys + reply, reply_length, size, scores + shared);
        float total = exponentiate(scores, shared + reply_length, scale);
        for (long i = 0; i < size; i += CHUNK) {
          vector sums[CHUNK_VECTORS] = {0};
          add_values(scores, context_values + context + i, shared, size, sums);
          add_values(scores + shared, reply_values + reply + i, reply_length, size, sums);
          for (int v = 0; v < CHUNK_VECTORS; v++)
            ((vector *)(out + own + i))[v] = sums[v] / total;
        }
      }
    }
}
