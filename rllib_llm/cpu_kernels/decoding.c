// Attention for one new token per row. In torch it takes twenty calls, each too small to pay off.

#include "panels.h"

// So many heads read their shared keys at once. A head's size must be a multiple of STRIP.
enum { TOGETHER = 4, REPLY_CHUNK = 4 * CHUNK };

// Returns the scores of LANES / heads keys, each for every head. If fewer keys are left, the last
// one is repeated.
INLINE vector score(const float *const *queries, const float *keys, long count, long size,
                    int heads) {
  integers even;
  for (int lane = 0; lane < LANES; lane++)
    even[lane] = 2 * lane;
  vector sums[LANES] = {0};
  for (long i = 0; i < size; i += LANES)
#pragma GCC unroll 16
    for (int s = 0; s < LANES; s++)
      sums[s] += AT(queries[s % heads] + i) * AT(keys + min(s / heads, count - 1) * size + i);
  // Adding neighbours, again and again, leaves each total in a lane of its own.
#pragma GCC unroll 4
  for (int left = LANES / 2; left; left /= 2)
#pragma GCC unroll 8
    for (int k = 0; k < left; k++)
      sums[k] = __builtin_shuffle(sums[2 * k], sums[2 * k + 1], even) +
                __builtin_shuffle(sums[2 * k], sums[2 * k + 1], even + 1);
  return sums[0];
}

// Every step reads the whole cache from memory, in pieces too short for the processor to foresee.
INLINE void fetch(const float *numbers, long count) {
  for (long i = 0; i < count; i += 16)
    __builtin_prefetch(numbers + i);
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
    for (long k = first; k < first + taken; k += TILE) {
      fetch(keys + (k + CHUNK) * size, TILE * size);
      fetch(values + k * size, TILE * size);
      product(scores + (k - first) * PANEL, (Matrix){keys + k * size, size, 1}, query, TILE, size,
              PANEL, 0);
    }
    absorb(&softmax, sums, scores, values + first * size, taken, size);
  }
  for (long lane = 0; lane < count; lane++) {
    for (long i = 0; i < size; i++)
      out[rows[lane] * size + i] = sums[i * PANEL + lane];
    progress[2 * rows[lane]] = softmax.tops[lane];
    progress[2 * rows[lane] + 1] = softmax.totals[lane];
  }
}

// Continues the softmax that `attend_context` began, over a seat's own reply, and finishes it. Of
// the `heads` that it computes, those beyond `num_heads` repeat the last. The keys and values of
// the next reply lie `ahead` of these.
INLINE void attend_reply(const float *query, const float *keys, const float *values, long length,
                         long size, float scale, float *out, const float *progress, long ahead,
                         long num_heads, int heads) {
  const float *queries[TOGETHER];
  float tops[TOGETHER], totals[TOGETHER], kept[TOGETHER];
  for (int h = 0; h < heads; h++) {
    long own = min(h, num_heads - 1);
    queries[h] = query + own * size, tops[h] = progress[2 * own], totals[h] = progress[2 * own + 1];
  }
  for (long first = 0; first < length; first += REPLY_CHUNK) {
    ALIGNED float scores[REPLY_CHUNK * TOGETHER];
    long count = min(REPLY_CHUNK, length - first);
    vector top = every_lane(HIDDEN), added = {0};
    for (long k = 0; k < count; k += LANES / heads) {
      const float *own = keys + (first + k) * size;
      fetch(own + ahead, LANES / heads * size);
      AT(scores + k * heads) = score(queries, own, count - k, size, heads) * scale;
      top = larger(AT(scores + k * heads), top);
    }
    for (long s = count * heads; s % LANES; s++)
      scores[s] = HIDDEN;
    for (int h = 0; h < heads; h++) {
      float before = tops[h];
      for (int lane = h; lane < LANES; lane += heads)
        tops[h] = top[lane] > tops[h] ? top[lane] : tops[h];
      kept[h] = exponential(every_lane(before - tops[h]))[0], totals[h] *= kept[h];
    }
    for (int lane = 0; lane < LANES; lane++)
      top[lane] = tops[lane % heads];
    for (long s = 0; s < count * heads; s += LANES)
      added += AT(scores + s) = exponential(AT(scores + s) - top);
    for (int lane = 0; lane < LANES; lane++)
      totals[lane % heads] += added[lane];

    for (long i = 0; i < size; i += STRIP) {
      vector sums[TOGETHER][2] = {0};
      for (long k = 0; k < count; k++) {
        fetch(values + ahead + first * size + i * count + k * STRIP, STRIP);
#pragma GCC unroll 8
        for (int s = 0; s < 2 * heads; s++)
          sums[s / 2][s % 2] +=
              scores[k * heads + s / 2] * AT(values + (first + k) * size + i + s % 2 * LANES);
      }
#pragma GCC unroll 8
      for (int s = 0; s < 2 * heads; s++)
        if (s / 2 < num_heads) {
          float *own = out + s / 2 * size + i + s % 2 * LANES;
          AT(own) = AT(own) * kept[s / 2] + sums[s / 2][s % 2];
        }
    }
  }
  for (int h = 0; h < min(heads, num_heads); h++)
    for (long i = 0; i < size; i += LANES)
      AT(out + h * size + i) /= totals[h];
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
        long to_next = key_head + 1 < key_heads ? width : 1 - key_head * width;
        long ahead = to_next * cohort.reply_capacity * size;
        const float *own_keys = cohort.reply_keys + at, *own_values = cohort.reply_values + at;
        for (long own = first; own < first + group; own += TOGETHER) {
          long left = first + group - own;
          if (left == 1)
            attend_reply(queries + own * size, own_keys, own_values, cohort.reply_length, size,
                         scale, out + own * size, progress + 2 * own, ahead, left, 1);
          else
            attend_reply(queries + own * size, own_keys, own_values, cohort.reply_length, size,
                         scale, out + own * size, progress + 2 * own, ahead, left, TOGETHER);
        }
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
