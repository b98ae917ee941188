/* What a caller of attnkit does with CUDA, on device 0's primary context. The driver is opened at
 * run time, so this builds anywhere. A driver error ends the program. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* False without a driver or a GPU. It may be called again. */
bool gpu_open(void);

/* Destroys every allocation, stream and graph. */
void gpu_reset(void);

/* Each thread but the one that opened the GPU calls this before the functions below. */
void gpu_attach(void);
bool gpu_is_attached(void);

/* Makes current a green context of 8 SMs that need not be co-scheduled, until gpu_attach, and
 * returns its stream. For one thread only. */
void *gpu_enter_green_context(void);
void gpu_free_green_context(void);

/* Says what the GPU is working on, or NULL. An error or a hang ends the program with this name. */
void gpu_watch(const char *work, unsigned seconds);

const char *gpu_name(void);
int gpu_major_version(void); /* of its compute capability */
size_t gpu_l2_bytes(void);
size_t gpu_free_bytes(void);

char *gpu_allocate(size_t bytes);
void gpu_free(char *memory);

/* The stream does not synchronise with the default one. */
void *gpu_new_stream(void);
void gpu_wait(void *stream);

void gpu_fill(char *memory, unsigned char byte, size_t bytes, void *stream);
void gpu_copy(char *to, const char *from, size_t bytes, void *stream);
void gpu_upload(char *to, const char *from, size_t bytes, void *stream);
void gpu_download(char *to, const char *from, size_t bytes, void *stream); /* waits */

/* Capture is in CUDA's strictest mode, where any allocation or synchronisation is an error. */
void gpu_begin_graph(void *stream);
void *gpu_end_graph(void *stream);
void gpu_free_graph(void *graph);

/* Waits for the replay, and returns its seconds on the GPU. */
double gpu_replay(void *graph, void *stream);
