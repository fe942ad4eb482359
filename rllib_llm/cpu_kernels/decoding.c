// Attention for one new token per row. In torch it takes twenty calls, each too small to pay off.

#include "panels.h"

enum { SPAN = 32, SPAN_VECTORS = SPAN / LANES }; // A head's size must be a multiple of SPAN.

// Returns the scores of LANES keys. If fewer are left, the last key's score is repeated.
INLINE vector score(const float *query, const float *keys, long count, long size) {
  integers even;
  for (int lane = 0; lane < LANES; lane++)
    even[lane] = 2 * lane;
  vector sums[LANES] = {0};
  for (long i = 0; i < size; i += SPAN)
    for (int k = 0; k < LANES; k++)
      for (int v = 0; v < SPAN_VECTORS; v++)
        sums[k] += AT(query + i + v * LANES) * AT(keys + min(k, count - 1) * size + i + v * LANES);
  // Adding neighbours, again and again, leaves each key's total in a lane of its own.
#pragma GCC unroll 4
  for (int left = LANES / 2; left; left /= 2)
    for (int k = 0; k < left; k++)
      sums[k] = __builtin_shuffle(sums[2 * k], sums[2 * k + 1], even) +
                __builtin_shuffle(sums[2 * k], sums[2 * k + 1], even + 1);
  return sums[0];
}

// The rows of a line share its context, so they go through it together. This leaves in `out` the
// weighted values, and in `progress` each head's largest score and total weight.
static inline void attend_context(const float *queries, const long *rows, long count,
                                  const float *keys, const float *values, long length, long size,
                                  float scale, float *out, float *progress) {
  ALIGNED float query[size * PANEL], sums[size * PANEL], scores[CHUNK * PANEL];
  Softmax softmax = empty_softmax(sums, size);
  to_lanes(query, queries, rows, size, scale);
  for (long first = 0; first < length; first += CHUNK) {
    long taken = min(CHUNK, length - first);
    product(scores, (Matrix){keys + first * size, size, 1}, query, taken, size, PANEL, 0);
    absorb(&softmax, sums, scores, values + first * size, taken, size);
  }
  for (long lane = 0; lane < count; lane++) {
    for (long i = 0; i < size; i++)
      out[rows[lane] * size + i] = sums[i * PANEL + lane];
    progress[2 * rows[lane]] = softmax.tops[lane];
    progress[2 * rows[lane] + 1] = softmax.totals[lane];
  }
}

// Continues the softmax that `attend_context` began, over one head's own reply, and finishes it.
static inline void attend_reply(const float *query, const float *keys, const float *values,
                                long length, long size, float scale, float *out,
                                const float *progress) {
  float top = progress[0], total = progress[1];
  for (long first = 0; first < length; first += 4 * CHUNK) {
    ALIGNED float scores[4 * CHUNK];
    long count = min(4 * CHUNK, length - first);
    vector tops = every_lane(top);
    for (long k = 0; k < count; k += LANES) {
      AT(scores + k) = score(query, keys + (first + k) * size, count - k, size) * scale;
      tops = larger(AT(scores + k), tops);
    }
    float before = top;
    for (int lane = 0; lane < LANES; lane++)
      top = tops[lane] > top ? tops[lane] : top;
    float kept = exponential(every_lane(before - top))[0], added = 0;
    for (long k = 0; k < count; k += LANES)
      AT(scores + k) = exponential(AT(scores + k) - top);
#pragma omp simd reduction(+ : added)
    for (long k = 0; k < count; k++)
      added += scores[k];
    total = total * kept + added;
    for (long i = 0; i < size; i += SPAN) {
      // With two sums, an addition need not wait for the one before it.
      vector even[SPAN_VECTORS] = {0}, odd[SPAN_VECTORS] = {0};
      const float *column = values + first * size + i;
      for (long k = 0; k < count; k += 2)
        for (int v = 0; v < SPAN_VECTORS; v++) {
          even[v] += scores[k] * AT(column + k * size + v * LANES);
          if (k + 1 < count)
            odd[v] += scores[k + 1] * AT(column + (k + 1) * size + v * LANES);
        }
      for (int v = 0; v < SPAN_VECTORS; v++)
        AT(out + i + v * LANES) = AT(out + i + v * LANES) * kept + even[v] + odd[v];
    }
  }
  for (long i = 0; i < size; i += LANES)
    AT(out + i) /= total;
}

// Replies that began on one step. They are [lines, key heads, width, reply capacity, size], and
// contexts are [lines, key heads, context capacity, size], with a multiple of TILE as capacity.
typedef struct {
  const float *context_keys, *context_values;
  float *reply_keys, *reply_values;
  const long *seat_of_row, *row_of_seat, *context_lengths;
  long rows, lines, width, reply_capacity, context_capacity, reply_length;
} Cohort;

// Stores the new keys and values as the last of each seat's reply, and attends. Rows are sorted by
// line.
static void decode_cohort(const float *queries, const float *keys, const float *values, float *out,
                          float *progress, Cohort cohort, long heads, long size, long key_heads,
                          float scale, long threads) {
  const long *seat_of_row = cohort.seat_of_row, rows = cohort.rows, width = cohort.width;
  long group = heads / key_heads, starts[rows * group + 1], panels = 0;
  for (long place = 0; place < rows * group; place++)
    if (!panels || place - starts[panels - 1] == PANEL ||
        seat_of_row[place / group] / width != seat_of_row[(place - 1) / group] / width)
      starts[panels++] = place;
  starts[panels] = rows * group;

#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2) nowait
    for (long seat = 0; seat < cohort.lines * width; seat++)
      for (long key_head = 0; key_head < key_heads; key_head++) {
        long reply = (seat / width * key_heads + key_head) * width + seat % width;
        long to = (reply * cohort.reply_capacity + cohort.reply_length - 1) * size;
        long from = (cohort.row_of_seat[seat] * key_heads + key_head) * size;
        __builtin_memcpy(cohort.reply_keys + to, keys + from, size * sizeof(float));
        __builtin_memcpy(cohort.reply_values + to, values + from, size * sizeof(float));
      }

#pragma omp for collapse(2) schedule(dynamic)
    for (long panel = 0; panel < panels; panel++)
      for (long key_head = 0; key_head < key_heads; key_head++) {
        long count = starts[panel + 1] - starts[panel], own[PANEL];
        for (long lane = 0; lane < PANEL; lane++) {
          long place = starts[panel] + min(lane, count - 1);
          own[lane] = place / group * heads + key_head * group + place % group;
        }
        long line = seat_of_row[starts[panel] / group] / width;
        long context = (line * key_heads + key_head) * cohort.context_capacity * size;
        attend_context(queries, own, count, cohort.context_keys + context,
                       cohort.context_values + context, cohort.context_lengths[line], size, scale,
                       out, progress);
      }

#pragma omp for collapse(2) schedule(guided) nowait
    for (long row = 0; row < rows; row++)
      for (long key_head = 0; key_head < key_heads; key_head++) {
        long seat = seat_of_row[row];
        long reply = (seat / width * key_heads + key_head) * width + seat % width;
        long at = reply * cohort.reply_capacity * size, first = row * heads + key_head * group;
        for (long own = first; own < first + group; own++)
          attend_reply(queries + own * size, cohort.reply_keys + at, cohort.reply_values + at,
                       cohort.reply_length, size, scale, out + own * size, progress + 2 * own);
      }
  }
}

// Queries, keys, values and `out` are [rows, heads, size], with the rows of one cohort after those
// of another. `progress` is [rows, heads, 2].
void decode(const float *queries, const float *keys, const float *values, float *out,
            float *progress, const Cohort *cohorts, long count, long heads, long size,
            long key_heads, float scale, long threads) {
  for (long i = 0, row = 0; i < count; row += cohorts[i++].rows) {
    long at = row * heads * size, key_at = row * key_heads * size;
    decode_cohort(queries + at, keys + key_at, values + key_at, out + at,
                  progress + 2 * row * heads, cohorts[i], heads, size, key_heads, scale, threads);
  }
}
