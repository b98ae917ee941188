/* Keeps memory busy while the few-query kernel computes, by prefetching the keys that come next.
 *
 * A core reads fastest from a few sequential streams at once, since its hardware prefetcher then
 * runs ahead on each. On Zen 3, four streams give 1.6 times the rate of one, and three times that
 * of the order in which the products read. So the next keys' bytes are listed in the order of
 * memory, the list is cut into STREAMS parts, and the products prefetch a line of each in turn. */
#pragma once

#include "cpu/lib/prefetch.h"
#include "cpu/lib/vec.h"

#define STREAMS 4
#define PIECE_LINES 4
#define MOST_PIECES 2048 /* half a megabyte; any more is not prefetched */
#define MOST_LINES_AT_ONCE 8

typedef struct {
    int count;
    uintptr_t pieces[MOST_PIECES]; /* addresses, in the order of memory */
    _Alignas(CACHE_LINE) const char *lines[MOST_PIECES * PIECE_LINES + MOST_LINES_AT_ONCE];
} piece_list;

/* A place among a list's lines, in fixed point. */
#define ONE_LINE 1024
typedef struct {
    const char *const *lines;
    size_t at;
    size_t pace; /* for each vector that a product reads */
} read_ahead;

typedef struct {
    int count;
    int64_t stride;
} stepping;

/* Lists `bytes` bytes at each point of a grid. */
INLINE void list_pieces(piece_list *list, const char *from, stepping a, stepping b, int64_t bytes) {
    const bool a_inside = b.count == 1 || (a.count > 1 && a.stride < b.stride);
    stepping inner = a_inside ? a : b, outer = a_inside ? b : a;
    if (inner.stride == bytes || inner.count == 1) {
        bytes *= inner.count;
        inner.count = 1;
        if (outer.stride == bytes) bytes *= outer.count, outer.count = 1;
    }
    const int64_t each = divide_up(bytes, (int64_t)PIECE_LINES * CACHE_LINE);
    int64_t count = list->count;
    for (int i = 0; i < outer.count; i++) {
        for (int j = 0; j < inner.count; j++) {
            uintptr_t piece = (uintptr_t)from + i * outer.stride + j * inner.stride;
            for (const int64_t end = min_i64(count + each, MOST_PIECES); count < end;
                 count++, piece += (uintptr_t)PIECE_LINES * CACHE_LINE)
                list->pieces[count] = piece;
        }
    }
    list->count = (int)count;
}

/* Orders the list's lines, and spreads them over `reads` reads of a vector of `dtype`. */
static read_ahead start_reading(piece_list *list, int reads, ak_dtype dtype) {
    typedef uintptr_t turn __attribute__((vector_size(STREAMS * sizeof(uintptr_t))));
    const int64_t each = divide_up(list->count, STREAMS), count = each * STREAMS * PIECE_LINES;
    for (int i = list->count; i < each * STREAMS; i++) list->pieces[i] = list->pieces[i - 1];
    for (int64_t i = 0; i < each; i++) {
        turn lines;
        UNROLL
        for (int stream = 0; stream < STREAMS; stream++)
            lines[stream] = list->pieces[stream * each + i];
        UNROLL
        for (int line = 0; line < PIECE_LINES; line++, lines += CACHE_LINE)
            memcpy(list->lines + (i * PIECE_LINES + line) * STREAMS, &lines, sizeof lines);
    }
    for (int i = 0; i < MOST_LINES_AT_ONCE; i++) list->lines[count + i] = (const char *)list;
    const int fastest = ONE_LINE * LANES * dtype_bytes(dtype) / CACHE_LINE;
    return (read_ahead){list->lines, 0, min_i64(count * ONE_LINE / reads, fastest)};
}

/* For the first keys, which no product comes before. */
INLINE void read_all(const piece_list *list) {
    for (int line = 0; line < list->count * PIECE_LINES; line++) prefetch_line(list->lines[line]);
}

/* Call with each `vectors` vectors of `dtype` that a product reads. A burst of prefetches would
 * stall the arithmetic, so this is for inner loops. */
INLINE void keep_reading(read_ahead *r, int vectors, ak_dtype dtype) {
    UNROLL
    for (int line = 0; line * CACHE_LINE < vectors * LANES * dtype_bytes(dtype); line++)
        prefetch_line(r->lines[r->at / ONE_LINE + line]);
    r->at += r->pace * vectors;
}
