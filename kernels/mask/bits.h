/* Words of bits, one for each token or cell. */
#ifndef MASK_BITS_H
#define MASK_BITS_H

#include "math/language.h"

#define ALL_BITS (~0ull)

/* The last two need a word that is not 0. */
#ifdef __CUDACC_RTC__
INLINE int count_bits(u64 word) { return __popcll(word); }
INLINE int first_bit(u64 word) { return __ffsll((i64)word) - 1; }
INLINE int last_bit(u64 word) { return 63 - __clzll((i64)word); }
#else
INLINE int count_bits(u64 word) { return __builtin_popcountll(word); }
INLINE int first_bit(u64 word) { return __builtin_ctzll(word); }
INLINE int last_bit(u64 word) { return 63 - __builtin_clzll(word); }
#endif

/* These take any numbers, and leave out what a word has no room for. */
INLINE u64 bits_below(int end) { return end <= 0 ? 0 : end >= 64 ? ALL_BITS : (1ull << end) - 1; }
INLINE u64 bits_between(int begin, int end) { return bits_below(end) & ~bits_below(begin); }

/* The places whose number has a 0 in this binary digit. */
INLINE u64 places_without(int digit) { return ALL_BITS / ((1ull << (1 << digit)) + 1); }

/* Moves each bit to the place whose number has these two binary digits exchanged. */
INLINE u64 exchange_digits(u64 word, int low, int high) {
    int distance = (1 << high) - (1 << low);
    u64 different = (word ^ (word >> distance)) & places_without(high) & ~places_without(low);
    return word ^ different ^ (different << distance);
}

/* From a bit for each of 64 columns to four 16-bit quarters, and back. Bit j of quarter t is column
 * 8 (j / 2) + 2 t + j % 2, so quarter `lane % 4` is what keep_scores takes for 64 columns. */
INLINE u64 to_quarters(u64 word) {
    return exchange_digits(exchange_digits(exchange_digits(exchange_digits(word, 1, 4), 2, 5), 1, 2), 1, 3);
}

INLINE u64 from_quarters(u64 word) {
    return exchange_digits(exchange_digits(exchange_digits(exchange_digits(word, 1, 3), 1, 2), 2, 5), 1, 4);
}

/* In a transposition, bit j of word i becomes bit i of word j. Each of six rounds exchanges the off-diagonal squares of
 * one size, in 32 pairs of words. */
INLINE void transpose_pair(u64 words[64], int digit, int pair) {
    int side = 1 << digit, i = pair + (pair & -side);
    u64 different = ((words[i] >> side) ^ words[i + side]) & places_without(digit);
    words[i] ^= different << side;
    words[i + side] ^= different;
}

#endif
