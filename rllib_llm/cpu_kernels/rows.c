// What lies between the products of a layer and of the head, each in one pass over its tensors.

#include <math.h>

#include "rows.h"
#include "vectors.h"

enum { LEAST_SHARED = 1 << 14 }; // Fewer numbers are not worth waking another thread for.

// These two touch only `count` numbers, if that is less than a vector.
INLINE vector load(const float *from, long count, float padding) {
  if (count >= LANES)
    return AT(from);
  vector part = every_lane(padding);
  __builtin_memcpy(&part, from, count * sizeof(float));
  return part;
}

INLINE void store(float *to, long count, vector numbers) {
  if (count >= LANES) {
    AT(to) = numbers;
    return;
  }
  vector part = numbers;
  __builtin_memcpy(to, &part, count * sizeof(float));
}

INLINE float sum_of(vector numbers) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++)
    sum += numbers[lane];
  return sum;
}

INLINE float inverse_rms(const float *row, long width, float epsilon) {
  vector squares = {0};
  for (long i = 0; i < width; i += LANES)
    squares += load(row + i, width - i, 0) * load(row + i, width - i, 0);
  return 1 / sqrtf(sum_of(squares) / width + epsilon);
}

void normalise(const float *rows, const float *weight, float *out, long num_rows, long width,
               float epsilon, long threads) {
#pragma omp parallel for num_threads(threads) if (num_rows * width > LEAST_SHARED)
  for (long start = 0; start < num_rows * width; start += width) {
    float scale = inverse_rms(rows + start, width, epsilon);
#pragma omp simd
    for (long i = 0; i < width; i++)
      out[start + i] = rows[start + i] * scale * weight[i];
  }
}

// Each thread adds to its own zeroed line of `weight_grads`, so that the sums have a fixed order.
void normalise_gradients(const float *rows, const float *weight, const float *grads,
                         float *rows_grads, float *weight_grads, long num_rows, long width,
                         float epsilon, long threads) {
#pragma omp parallel for num_threads(threads) if (num_rows * width > LEAST_SHARED)
  for (long share = 0; share < threads; share++)
    for (long r = num_rows * share / threads; r < num_rows * (share + 1) / threads; r++) {
      const float *row = rows + r * width, *grad = grads + r * width;
      float scale = inverse_rms(row, width, epsilon), along = 0;
#pragma omp simd reduction(+ : along)
      for (long i = 0; i < width; i++)
        along += grad[i] * weight[i] * row[i];
      along *= scale / width;
#pragma omp simd
      for (long i = 0; i < width; i++) {
        weight_grads[share * width + i] += grad[i] * row[i] * scale;
        rows_grads[r * width + i] = (grad[i] * weight[i] - row[i] * scale * along) * scale;
      }
    }
}

// The rotary embedding, or its transpose. `heads` is [rows, heads, size], and may be `out`.
void rotate(const float *heads, const float *cosines, const float *sines, float *out, long num_rows,
            long num_heads, long size, long backward, long threads) {
  long half = size / 2, to_first = backward ? half : 0, to_second = half - to_first;
  float sign = backward ? -1 : 1;
#pragma omp parallel for num_threads(threads) if (num_rows * num_heads * size > LEAST_SHARED)
  for (long row = 0; row < num_rows; row++)
    for (long at = row * num_heads * size; at < (row + 1) * num_heads * size; at += size) {
      const float *cosine = cosines + row * size, *sine = sines + row * size;
#pragma omp simd
      for (long i = 0; i < half; i++) {
        float first = heads[at + i], second = heads[at + half + i];
        out[at + i] = first * cosine[i] - sign * second * sine[to_first + i];
        out[at + half + i] = second * cosine[half + i] + sign * first * sine[to_second + i];
      }
    }
}

INLINE vector sigmoid(vector x) { return 1 / (1 + exponential(-larger(x, every_lane(-80)))); }

// Computes out = silu(gates) * ups.
void gate(const float *gates, const float *ups, float *out, long count, long threads) {
#pragma omp parallel for num_threads(threads) if (count > LEAST_SHARED)
  for (long i = 0; i < count; i += LANES) {
    vector x = load(gates + i, count - i, 0);
    store(out + i, count - i, x * sigmoid(x) * load(ups + i, count - i, 0));
  }
}

void gate_gradients(const float *gates, const float *ups, const float *grads, float *gate_grads,
                    float *up_grads, long count, long threads) {
#pragma omp parallel for num_threads(threads) if (count > LEAST_SHARED)
  for (long i = 0; i < count; i += LANES) {
    long left = count - i;
    vector x = load(gates + i, left, 0), open = sigmoid(x), grad = load(grads + i, left, 0) * open;
    store(gate_grads + i, left, grad * load(ups + i, left, 0) * (1 + x * (1 - open)));
    store(up_grads + i, left, grad * x);
  }
}

// `summary` is [3, rows]: the largest logit, and with x for a logit less that, the sums of e^x and
// of x e^x.
void summarise_logits(const float *logits, float *summary, long num_rows, long words,
                      long threads) {
#pragma omp parallel for num_threads(threads) if (num_rows * words > LEAST_SHARED)
  for (long r = 0; r < num_rows; r++) {
    const float *row = logits + r * words;
    vector tops = every_lane(row[0]), sums = {0}, moments = {0};
    for (long i = 0; i < words; i += LANES)
      tops = larger(load(row + i, words - i, row[0]), tops);
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++)
      top = tops[lane] > top ? tops[lane] : top;
    for (long i = 0; i < words; i += LANES) {
      vector x = load(row + i, words - i, -1e30f) - top, weights = exponential(x);
      sums += weights, moments += x * weights;
    }
    summary[r] = top, summary[num_rows + r] = sum_of(sums);
    summary[2 * num_rows + r] = sum_of(moments);
  }
}

// Turns logits into p (offset + slope log p), the form of the gradients of log p and the entropy.
// `terms` is [4, rows]: two parts that add up to the log of the softmax's denominator, of which the
// first is the largest logit so that nothing is lost to rounding, and then the offset and slope.
void logit_gradients(float *logits, const float *terms, long num_rows, long words, long threads) {
#pragma omp parallel for num_threads(threads) if (num_rows * words > LEAST_SHARED)
  for (long r = 0; r < num_rows; r++) {
    float *row = logits + r * words, top = terms[r], rest = terms[num_rows + r];
    float offset = terms[2 * num_rows + r], slope = terms[3 * num_rows + r];
    for (long i = 0; i < words; i += LANES) {
      vector logprobs = load(row + i, words - i, top) - top - rest;
      store(row + i, words - i, exponential(logprobs) * (offset + slope * logprobs));
    }
  }
}
