// How a factor of a product by patches gets to shared memory, a chunk of its depth at a time, and
// from there to a warp. ALONG says how its rows run: see factor_layout.
#pragma once

#include "cuda/jagged/piece.cuh"
#include "cuda/lib/sm80_mma.cuh"

struct Strided {
    char *data;
    unsigned stride;
};

template <bool ALONG> DEVICE Strided from_line(char *data, unsigned stride, int line) {
    return {moved(data, line, ALONG ? stride : ELEMENT), stride};
}

// Has x worked out here, ahead of a wait, and not where it is used.
DEVICE int pinned(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

// ---- Loading ----

// A thread's part in loading a factor: the same granule of every few rows.
template <bool ALONG> struct Loader {
    char *global;    // in the chunk's row 0
    uint32_t shared; // likewise
    unsigned stride;
    int row, byte, lines;
    bool aligned; // every row, at both ends
};

template <bool ALONG> DEVICE Loader<ALONG> new_loader(const factor_layout &s) {
    const int thread = threadIdx.x, row = thread >> s.lane_bits;
    const int byte = (thread - (row << s.lane_bits)) * GRANULE;
    return {nullptr, (uint32_t)pinned(smem_address(room()) + s.offset + byte), 0, pinned(row),
            pinned(byte)};
}

template <bool ALONG> DEVICE void aim(Loader<ALONG> *l, Strided from, int lines, int depth) {
    l->global = from.data + (unsigned)l->byte, l->stride = from.stride, l->lines = lines;
    l->aligned =
        (phase_of(from.data) | from.stride | (ALONG ? depth : lines) * ELEMENT) % GRANULE == 0;
}

DEVICE void cp_async_if(bool wanted, uint32_t to, const char *from, int bytes) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0;"
                 "@p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::"r"(to),
                 "l"(from), "r"(bytes), "r"((int)wanted)
                 : "memory");
}

// Zeros pad the depth to a multiple of 16. An unaligned row comes in the granules around it, and so
// needs one more.
template <bool ALONG>
DEVICE void start_load(const Loader<ALONG> &l, const factor_layout &s, int depth) {
    const int padded = depth + 15 & -16;
    const int bytes = (ALONG ? depth : l.lines) * ELEMENT - l.byte;
    const int padded_bytes = ALONG ? padded * ELEMENT - l.byte : bytes;
    const int rows = ALONG ? l.lines : depth, padded_rows = ALONG ? rows : padded;
    if (padded_bytes <= 0) return;
    if (l.aligned) {
        NO_UNROLL
        for (int row = l.row; row < padded_rows;) {
            UNROLL
            for (int i = 0; i < 4; i++, row += s.step)
                cp_async_if(row < padded_rows, l.shared + row * s.pitch,
                            moved(l.global, row, l.stride),
                            (ALONG ? bytes > 0 : row < rows) ? GRANULE : 0);
        }
        return;
    }
    NO_UNROLL
    for (int row = l.row; row < padded_rows; row += s.step) {
        const char *from = moved(l.global, row, l.stride);
        const int phase = phase_of(from), left = row < rows ? bytes + phase : 0;
        const uint32_t to = l.shared + row * s.pitch;
        cp_async_if(true, to, from - phase, min(max(left, 0), GRANULE));
        cp_async_if(padded_bytes <= GRANULE, to + GRANULE, from - phase + GRANULE,
                    min(max(left - GRANULE, 0), GRANULE));
    }
}

// Once they have arrived, the lanes that loaded such a row move it to its place.
template <bool ALONG>
DEVICE void align_rows(const Loader<ALONG> &l, const factor_layout &s, int depth) {
    if (l.aligned) return;
    const int others = 31 >> s.lane_bits; // rows of the same warp, which must loop alike
    const int rows = (ALONG ? l.lines : depth) + others & ~others;
    __syncwarp();
    NO_UNROLL
    for (int row = l.row; row < rows; row += s.step) {
        uint4 *at = (uint4 *)__cvta_shared_to_generic(l.shared + row * s.pitch);
        const uint4 granule = shifted<Element>(at[0], at[1], phase_of(l.global) + row * l.stride);
        __syncwarp();
        *at = granule;
    }
}

template <bool ALONG> DEVICE char *at_depth(const Loader<ALONG> &l, int depth) {
    return moved(l.global, depth, ALONG ? ELEMENT : l.stride);
}

// Asks the L2 for `depth` from `start` on, up to 256 bytes of each row.
template <bool ALONG> DEVICE void prefetch(const Loader<ALONG> &l, int start, int depth) {
    const char *first = at_depth(l, start) - l.byte;
    const int bytes = (ALONG ? depth : l.lines) * ELEMENT;
    NO_UNROLL
    for (int row = threadIdx.x; row < (ALONG ? l.lines : depth); row += blockDim.x) {
        const char *line = moved(first, row, l.stride);
        prefetch_to_l2(line);
        if (bytes > 128) prefetch_to_l2(line + 128);
    }
}

// ---- Reading squares of 16 lines by 16 of depth ----

template <bool ALONG> DEVICE int offset_of(int pitch, int line, int depth) {
    return (ALONG ? line : depth) * pitch + (ALONG ? depth : line) * ELEMENT;
}

#if MATH == MATH_F16 || MATH == MATH_BF16

// The lane's row of a square, in the order of a left or a right operand's registers.
template <bool ALONG, bool LEFT> DEVICE int lane_offset(int pitch) {
    const int odd = lane_id() & 8, late = lane_id() / 16 * 8;
    return offset_of<ALONG>(pitch, LEFT ? odd : late, LEFT ? late : odd) + lane_id() % 8 * pitch;
}

template <bool ALONG, bool LEFT> DEVICE Fragment read_square(const char *at, int) {
    Fragment x;
    if (ALONG)
        ldmatrix_x4(x.r, at);
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.r[0]), "=r"(x.r[1]), "=r"(x.r[2]), "=r"(x.r[3])
                     : "r"(smem_address(at))
                     : "memory");
    return x;
}

#else

template <bool ALONG, bool LEFT> DEVICE int lane_offset(int pitch) {
    return offset_of<ALONG>(pitch, lane_id() / 4, lane_id() % 4);
}

template <bool ALONG, bool LEFT> DEVICE Fragment read_square(const char *at, int pitch) {
    uint32_t bits[8];
    UNROLL
    for (int i = 0; i < 8; i++)
        bits[i] = *(const uint32_t *)(at + offset_of<ALONG>(pitch, 8 * (LEFT ? i % 2 : i / 4),
                                                            4 * (LEFT ? i / 2 : i % 4)));
    return split<(LEFT ? ROUNDED : TRUNCATED)>(bits);
}

#endif

// The lane's place in the square that starts at `line`, as bytes from room().
template <bool ALONG, bool LEFT> DEVICE int first_square(const factor_layout &s, int line) {
    return pinned(s.offset + offset_of<ALONG>(s.pitch, line, 0) +
                  lane_offset<ALONG, LEFT>(s.pitch));
}
