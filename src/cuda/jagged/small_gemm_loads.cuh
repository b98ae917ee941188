// How an input of the small GEMM gets to shared memory, block_k of its depth at a time, and from
// there into fragments. See operand_layout for lines and K_MAJOR.
#pragma once

#include "cuda/jagged/work_item.cuh"
#include "cuda/lib/sm80_mma.cuh"

// A matrix whose rows in memory are contiguous, and `stride` bytes apart.
struct Strided {
    char *data;
    unsigned stride;
};

template <bool K_MAJOR> DEVICE Strided from_line(char *data, unsigned stride, int line) {
    return {offset_by(data, line, K_MAJOR ? stride : ELEMENT), stride};
}

// ---- Loading ----

// A thread's state for loading one input. It copies the same vector of every few rows.
template <bool K_MAJOR> struct OperandLoader {
    char *global;    // in row 0 of the K block
    uint32_t shared; // likewise
    unsigned stride;
    int row, byte, lines;
    bool aligned; // every row, at both ends
};

template <bool K_MAJOR> DEVICE OperandLoader<K_MAJOR> new_loader(const operand_layout &s) {
    const int thread = threadIdx.x, row = thread >> s.lane_bits;
    const int byte = (thread - (row << s.lane_bits)) * VECTOR_BYTES;
    return {nullptr, (uint32_t)computed_now(smem_address(scratch()) + s.offset + byte), 0,
            computed_now(row), computed_now(byte)};
}

template <bool K_MAJOR>
DEVICE void start_tile(OperandLoader<K_MAJOR> *l, Strided from, int lines, int depth) {
    l->global = from.data + (unsigned)l->byte, l->stride = from.stride, l->lines = lines;
    const int row_bytes = (K_MAJOR ? depth : lines) * ELEMENT;
    l->aligned = (misalignment_of(from.data) | from.stride | row_bytes) % VECTOR_BYTES == 0;
}

// Starts to load a K block. Zeros pad the depth to a multiple of 16. An unaligned row comes in the
// vectors around it, and so needs one more.
template <bool K_MAJOR>
DEVICE void start_load(const OperandLoader<K_MAJOR> &l, const operand_layout &s, int depth) {
    const int padded = depth + 15 & -16;
    const int bytes = (K_MAJOR ? depth : l.lines) * ELEMENT - l.byte;
    const int padded_bytes = K_MAJOR ? padded * ELEMENT - l.byte : bytes;
    const int rows = K_MAJOR ? l.lines : depth, padded_rows = K_MAJOR ? rows : padded;
    if (padded_bytes <= 0) return;
    if (l.aligned) {
        NO_UNROLL
        for (int row = l.row; row < padded_rows;) {
            UNROLL
            for (int i = 0; i < 4; i++, row += s.step)
                cp_async_zfill_if(row < padded_rows, l.shared + row * s.pitch,
                                  offset_by(l.global, row, l.stride),
                                  (K_MAJOR ? bytes > 0 : row < rows) ? VECTOR_BYTES : 0);
        }
        return;
    }
    NO_UNROLL
    for (int row = l.row; row < padded_rows; row += s.step) {
        const char *from = offset_by(l.global, row, l.stride);
        const int misalignment = misalignment_of(from),
                  left = row < rows ? bytes + misalignment : 0;
        char *to = (char *)__cvta_shared_to_generic(l.shared + row * s.pitch);
        UNROLL
        for (int at = 0; at <= VECTOR_BYTES; at += VECTOR_BYTES)
            if (at == 0 || padded_bytes <= VECTOR_BYTES)
                copy_vector_start(to + at, from - misalignment + at,
                                  min(max(left - at, 0), VECTOR_BYTES), s.last_vector);
    }
}

// Once the loads have landed, the lanes that loaded an unaligned row shift it into place.
template <bool K_MAJOR>
DEVICE void align_rows(const OperandLoader<K_MAJOR> &l, const operand_layout &s, int depth) {
    if (l.aligned) return;
    const int others = 31 >> s.lane_bits; // rows of the same warp, which must loop alike
    const int rows = (K_MAJOR ? l.lines : depth) + others & ~others;
    __syncwarp();
    NO_UNROLL
    for (int row = l.row; row < rows; row += s.step) {
        uint4 *at = (uint4 *)__cvta_shared_to_generic(l.shared + row * s.pitch);
        const uint4 vector =
            shifted<Element>(at[0], at[1], misalignment_of(l.global) + row * l.stride);
        __syncwarp();
        *at = vector;
    }
}

template <bool K_MAJOR> DEVICE char *at_depth(const OperandLoader<K_MAJOR> &l, int depth) {
    return offset_by(l.global, depth, K_MAJOR ? ELEMENT : l.stride);
}

// Prefetches `depth` from `start` on to the L2, up to 256 bytes of each row.
template <bool K_MAJOR>
DEVICE void prefetch(const OperandLoader<K_MAJOR> &l, int start, int depth) {
    const char *first = at_depth(l, start) - l.byte;
    const int bytes = (K_MAJOR ? depth : l.lines) * ELEMENT;
    NO_UNROLL
    for (int row = threadIdx.x; row < (K_MAJOR ? l.lines : depth); row += blockDim.x) {
        const char *line = offset_by(first, row, l.stride);
        prefetch_to_l2(line);
        if (bytes > 128) prefetch_to_l2(line + 128);
    }
}

// ---- Reading fragments of 16 lines by 16 of depth ----

template <bool K_MAJOR> DEVICE int offset_of(int pitch, int line, int depth) {
    return (K_MAJOR ? line : depth) * pitch + (K_MAJOR ? depth : line) * ELEMENT;
}

#if MATH == MATH_F16 || MATH == MATH_BF16

// The lane's row of a fragment, in the order of a left or a right operand's registers.
template <bool K_MAJOR, bool LEFT> DEVICE int lane_offset(int pitch) {
    const int odd = lane_id() & 8, late = lane_id() / 16 * 8;
    return offset_of<K_MAJOR>(pitch, LEFT ? odd : late, LEFT ? late : odd) + lane_id() % 8 * pitch;
}

template <bool K_MAJOR, bool LEFT> DEVICE Fragment read_fragment(const char *at, int) {
    Fragment x;
    if (K_MAJOR)
        ldmatrix_x4(x.r, at);
    else
        ldmatrix_x4_trans(x.r, at);
    return x;
}

#else

template <bool K_MAJOR, bool LEFT> DEVICE int lane_offset(int pitch) {
    return offset_of<K_MAJOR>(pitch, lane_id() / 4, lane_id() % 4);
}

template <bool K_MAJOR, bool LEFT> DEVICE Fragment read_fragment(const char *at, int pitch) {
    uint32_t bits[8];
    UNROLL
    for (int i = 0; i < 8; i++)
        bits[i] = *(const uint32_t *)(at + offset_of<K_MAJOR>(pitch, 8 * (LEFT ? i % 2 : i / 4),
                                                              4 * (LEFT ? i / 2 : i % 4)));
    return split<(LEFT ? ROUNDED : TRUNCATED)>(bits);
}

#endif

// The lane's place in the fragment that starts at `line`, in bytes from scratch().
template <bool K_MAJOR, bool LEFT> DEVICE int first_fragment(const operand_layout &s, int line) {
    return computed_now(s.offset + offset_of<K_MAJOR>(s.pitch, line, 0) +
                        lane_offset<K_MAJOR, LEFT>(s.pitch));
}
