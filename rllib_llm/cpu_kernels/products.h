#pragma once

// A linear layer. Its adapter adds scale * rows @ down.T @ up.T, unless its rank is 0.
typedef struct {
  const float *weight, *bias, *down, *up; // The bias may be null.
  long outputs, rank;
  float scale;
} Projection;

void project(const float *rows, const Projection *projections, float *out, float *panels,
             long count, long num_rows, long inputs, long threads);
