// Two matrix products that BLAS libraries do slowly. All matrices are fp32 and row-major.

#include "products.h"
#include "vectors.h"

// A tile's 12 sums, 2 vectors of rows and 1 weight fit the 16 registers of AVX2. AVX-512 has room
// for more, and needs 8 sums under way to be kept busy.
enum { TILE_OUTPUTS = 6, LINES = LANES == 8 ? 6 : 8, PANEL_ROWS = 2 * LANES };
enum { CACHED_FLOATS = 1 << 16, MIN_CACHED_PANELS = 4 };

// Transposes `count` vectors, a power of two: their first lanes come first, then their second.
INLINE void interleave(vector *vectors, int count) {
  integers low;
  for (int lane = 0; lane < LANES; lane++)
    low[lane] = lane / 2 + lane % 2 * LANES;
#pragma GCC unroll 4
  for (int done = 1; done < count; done *= 2) {
    vector mixed[LANES];
#pragma GCC unroll 8
    for (int v = 0; v < count / 2; v++) {
      mixed[2 * v] = __builtin_shuffle(vectors[v], vectors[v + count / 2], low);
      mixed[2 * v + 1] = __builtin_shuffle(vectors[v], vectors[v + count / 2], low + LANES / 2);
    }
#pragma GCC unroll 16
    for (int v = 0; v < count; v++)
      vectors[v] = mixed[v];
  }
}

// Gives each of LANES rows a lane of the panel. If fewer are left, the last is repeated.
static void pack(const float *rows, float *panel, long rows_left, long inputs) {
  long i = 0;
  for (; i + LANES <= inputs; i += LANES) {
    vector block[LANES];
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++)
      block[row] = AT(rows + min(row, rows_left - 1) * inputs + i);
    interleave(block, LANES);
#pragma GCC unroll 16
    for (int v = 0; v < LANES; v++)
      AT(panel + (i + v) * PANEL_ROWS) = block[v];
  }
  for (; i < inputs; i++)
    for (int row = 0; row < LANES; row++)
      panel[i * PANEL_ROWS + row] = rows[min(row, rows_left - 1) * inputs + i];
}

// The sums are local to it, or gcc would not keep them all in registers.
INLINE void accumulate_vectors(vector totals[2][8], const float *panel, const float *weight,
                               long outputs_left, long inputs, int vectors) {
  const float *lines[LINES], *next_tile = weight + LINES * inputs;
  for (int o = 0; o < LINES; o++)
    lines[o] = weight + min(o, outputs_left - 1) * inputs;
  vector sums[2][LINES] = {0};
#pragma GCC unroll 2
  for (long i = 0; i < inputs; i++) {
    __builtin_prefetch(next_tile + i * LINES, 0, 2);
#pragma GCC unroll 8
    for (int o = 0; o < LINES; o++)
#pragma GCC unroll 2
      for (int v = 0; v < vectors; v++)
        sums[v][o] += lines[o][i] * AT(panel + i * PANEL_ROWS + v * LANES);
  }
#pragma GCC unroll 8
  for (int o = 0; o < LINES; o++)
    for (int v = 0; v < vectors; v++)
      totals[v][o] += sums[v][o];
}

static __attribute__((noinline)) void accumulate(vector totals[2][8], const float *panel,
                                                 const float *weight, long outputs_left,
                                                 long inputs, long num_rows) {
  if (num_rows > LANES)
    accumulate_vectors(totals, panel, weight, outputs_left, inputs, 2);
  else
    accumulate_vectors(totals, panel, weight, outputs_left, inputs, 1);
}

// An adapter's first product stays a panel, which the layer's tiles go on to as further inputs.
INLINE void low_rank_tile(const Projection *layer, const float *panel, float *low, long first,
                          long num_rows, long inputs) {
  vector sums[2][8] = {0};
  accumulate(sums, panel, layer->down + first * inputs, layer->rank - first, inputs, num_rows);
  for (int o = 0; o < min(LINES, layer->rank - first); o++)
    for (int v = 0; v < 2; v++)
      AT(low + (first + o) * PANEL_ROWS + v * LANES) = sums[v][o] * layer->scale;
}

INLINE void tile(const Projection *layer, const float *panel, const float *low, float *out,
                 long first, long num_rows, long inputs) {
  long outputs = layer->outputs, left = outputs - first;
  vector sums[2][8];
#pragma GCC unroll 8
  for (int o = 0; o < 8; o++)
    sums[0][o] = sums[1][o] = every_lane(layer->bias ? layer->bias[first + min(o, left - 1)] : 0);
  accumulate(sums, panel, layer->weight + first * inputs, left, inputs, num_rows);
  if (layer->rank)
    accumulate(sums, low, layer->up + first * layer->rank, left, layer->rank, num_rows);

  interleave(sums[0], 8);
  interleave(sums[1], 8);
  for (long row = 0; row < num_rows; row++) {
    const float *line = (const float *)sums + 8 * row;
    if (left >= LINES)
      __builtin_memcpy(out + row * outputs + first, line, LINES * sizeof(float));
    else
      __builtin_memcpy(out + row * outputs + first, line, left * sizeof(float));
  }
}

// Applies `count` layers to the same rows, and leaves their results one after another in `out`.
// BLAS libraries repack the weight on every call, which for the few rows of a decoding step costs
// more than the arithmetic. This repacks the rows instead, and reads each weight where it lies.
// `panels` is scratch space for the rows, with their number rounded up to a multiple of 32, and
// each as wide as the inputs and all ranks together.
void project(const float *rows, const Projection *layers, float *out, float *panels, long count,
             long num_rows, long inputs, long threads) {
  long cached_panels = CACHED_FLOATS / (inputs * PANEL_ROWS);
  long block = PANEL_ROWS * (cached_panels < MIN_CACHED_PANELS ? MIN_CACHED_PANELS : cached_panels);
  long padded = round_up(num_rows, PANEL_ROWS);
  float *lows[count + 1], *outs[count + 1];
  lows[0] = panels + padded * inputs, outs[0] = out;
  for (long l = 0; l < count; l++) {
    lows[l + 1] = lows[l] + padded * layers[l].rank;
    outs[l + 1] = outs[l] + num_rows * layers[l].outputs;
  }

#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (long row = 0; row < num_rows; row += LANES)
      pack(rows + row * inputs, panels + (row - row % PANEL_ROWS) * inputs + row % PANEL_ROWS,
           num_rows - row, inputs);

    for (long l = 0; l < count; l++) {
#pragma omp for collapse(2) nowait
      for (long row = 0; row < num_rows; row += PANEL_ROWS)
        for (long o = 0; o < layers[l].rank; o += LINES)
          low_rank_tile(layers + l, panels + row * inputs, lows[l] + row * layers[l].rank, o,
                        num_rows - row, inputs);
    }
    if (lows[count] > lows[0]) {
#pragma omp barrier
    }

    for (long start = 0; start < num_rows; start += block)
      for (long l = 0; l < count; l++) {
#pragma omp for nowait schedule(guided, 2)
        for (long o = 0; o < layers[l].outputs; o += LINES)
          for (long row = start; row < min(start + block, num_rows); row += PANEL_ROWS)
            tile(layers + l, panels + row * inputs, lows[l] + row * layers[l].rank,
                 outs[l] + row * layers[l].outputs, o, min(num_rows - row, PANEL_ROWS), inputs);
      }
  }
}

// Computes out = rows @ weight.T.
void multiply(const float *rows, const float *weight, float *out, float *panels, long num_rows,
              long inputs, long outputs, long threads) {
  Projection layer = {.weight = weight, .outputs = outputs};
  project(rows, &layer, out, panels, 1, num_rows, inputs, threads);
}

// The same for a stack of weights. Weight `w` takes the rows from bounds[w] up to bounds[w + 1].
void multiply_groups(const float *rows, const float *stack, const long *bounds, float *out,
                     float *panels, long num_weights, long inputs, long outputs, long threads) {
  for (long w = 0; w < num_weights; w++)
    if (bounds[w] < bounds[w + 1])
      multiply(rows + bounds[w] * inputs, stack + w * inputs * outputs, out + bounds[w] * outputs,
               panels, bounds[w + 1] - bounds[w], inputs, outputs, threads);
}

enum { DEPTH = 256, SPAN = 384, STRIP_VECTORS = LANES / 4, STRIP = STRIP_VECTORS * LANES };

static inline void copy_padded(float *to, const float *from, long available, int count) {
  if (available >= count)
    __builtin_memcpy(to, from, count * sizeof(float));
  else
    for (int i = 0; i < count; i++)
      to[i] = i < available ? from[i] : 0;
}

static inline void add_tile(const float *grads, const float *strip, float *total, long depth,
                            long outputs_left, long inputs_left, long inputs) {
  vector sums[TILE_OUTPUTS][STRIP_VECTORS] = {0};
  for (int o = 0; o < TILE_OUTPUTS; o++)
    for (int v = 0; v < STRIP_VECTORS; v++)
      __builtin_prefetch(total + o * inputs + v * LANES, 1);
#pragma GCC unroll 2
  for (long row = 0; row < depth; row++)
    for (int o = 0; o < TILE_OUTPUTS; o++)
      for (int v = 0; v < STRIP_VECTORS; v++)
        sums[o][v] += grads[row * TILE_OUTPUTS + o] * ((const vector *)(strip + row * STRIP))[v];

  float lines[TILE_OUTPUTS][STRIP];
  for (int o = 0; o < TILE_OUTPUTS; o++)
    for (int v = 0; v < STRIP_VECTORS; v++)
      ((vector *)lines[o])[v] = sums[o][v];
  for (int o = 0; o < min(TILE_OUTPUTS, outputs_left); o++)
    if (inputs_left >= STRIP)
      for (int v = 0; v < STRIP_VECTORS; v++)
        ((vector *)(total + o * inputs))[v] += ((vector *)lines[o])[v];
    else
      for (int i = 0; i < inputs_left; i++)
        total[o * inputs + i] += lines[o][i];
}

// Adds grad.T @ rows to `total`, without a transposed copy of `grad` or a second matrix as large.
// `strips` is scratch space for DEPTH x SPAN numbers, which stay in the second-level cache.
void add_gradient(const float *grad, const float *rows, float *total, float *strips, long num_rows,
                  long inputs, long outputs, long threads) {
#pragma omp parallel num_threads(threads)
  for (long first = 0; first < num_rows; first += DEPTH)
    for (long start = 0; start < inputs; start += SPAN) {
      long depth = min(DEPTH, num_rows - first), span = min(SPAN, inputs - start);
#pragma omp for
      for (long row = 0; row < depth; row++)
        for (long s = 0; s < span; s += STRIP)
          copy_padded(strips + s * DEPTH + row * STRIP, rows + (first + row) * inputs + start + s,
                      span - s, STRIP);

#pragma omp for schedule(guided, 4)
      for (long o = 0; o < outputs; o += TILE_OUTPUTS) {
        float grads[DEPTH * TILE_OUTPUTS];
        for (long row = 0; row < depth; row++) {
          const float *source = grad + (first + row) * outputs + o;
          __builtin_prefetch(source + 16, 0, 2);
          copy_padded(grads + row * TILE_OUTPUTS, source, outputs - o, TILE_OUTPUTS);
        }
        for (long s = 0; s < span; s += STRIP)
          add_tile(grads, strips + s * DEPTH, total + o * inputs + start + s, depth, outputs - o,
                   span - s, inputs);
      }
    }
}
