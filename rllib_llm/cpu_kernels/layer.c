// The two halves of a Llama-like decoder layer, for a few rows and without gradients.

#include "products.h"
#include "rows.h"

static void add(float *total, const float *more, long count) {
  for (long i = 0; i < count; i++)
    total[i] += more[i];
}

// `layers` make the queries, keys and values, which follow each other in `out`. The norms of
// queries and keys may be null.
void before_attention(const float *hidden, const float *cosines, const float *sines,
                      const float *norm, const float *query_norm, const float *key_norm,
                      const Projection *layers, float *out, float *scratch, long scratch_line,
                      long num_rows, long width, long size, float epsilon, long threads) {
  float *panels = scratch, *normalised = scratch + scratch_line;
  normalise(hidden, norm, normalised, num_rows, width, epsilon, threads);
  project(normalised, layers, out, panels, 3, num_rows, width, threads);
  const float *head_norms[] = {query_norm, key_norm};
  for (int part = 0; part < 2; out += num_rows * layers[part++].outputs) {
    long heads = layers[part].outputs / size;
    if (head_norms[part])
      normalise(out, head_norms[part], out, num_rows * heads, size, epsilon, threads);
    rotate(out, cosines, sines, out, num_rows, heads, size, 0, threads);
  }
}

// `layers` are the attention's output, and the MLP's gate, up and down.
void after_attention(const float *hidden, const float *attended, const float *norm,
                     const Projection *layers, float *out, float *scratch, long scratch_line,
                     long num_rows, long width, long attended_width, float epsilon, long threads) {
  long inner_width = layers[1].outputs;
  float *panels = scratch, *narrow = panels + scratch_line, *gates = narrow + scratch_line;
  project(attended, layers, out, panels, 1, num_rows, attended_width, threads);
  add(out, hidden, num_rows * width);
  normalise(out, norm, narrow, num_rows, width, epsilon, threads);
  project(narrow, layers + 1, gates, panels, 2, num_rows, width, threads);
  gate(gates, gates + num_rows * inner_width, gates, num_rows * inner_width, threads);
  project(gates, layers + 3, narrow, panels, 1, num_rows, inner_width, threads);
  add(out, narrow, num_rows * width);
}
