/* What nvcc declares and an older clang does not. They are templates, so that a newer clang's own
 * declarations take precedence. */
#pragma once

template <typename T> __device__ T __reduce_add_sync(unsigned lanes, T value);
template <typename T> __device__ T __reduce_max_sync(unsigned lanes, T value);
template <typename T> __device__ T __reduce_min_sync(unsigned lanes, T value);
template <typename T> __device__ T __reduce_or_sync(unsigned lanes, T value);
template <typename T> __device__ T __ldcg(const T *address);
template <typename T> __device__ T __ldcs(const T *address);
