#pragma once

void normalise(const float *rows, const float *weight, float *out, long num_rows, long width,
               float epsilon, long threads);
void rotate(const float *heads, const float *cosines, const float *sines, float *out, long num_rows,
            long num_heads, long size, long backward, long threads);
void gate(const float *gates, const float *ups, float *out, long count, long threads);
