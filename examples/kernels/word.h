/* A word is a run of bytes other than the white space of the C locale. */
#pragma once

#ifdef __CUDACC__
#define WORD_FUNCTION static inline __device__
#else
#define WORD_FUNCTION static inline
#endif

WORD_FUNCTION int is_space(unsigned char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

WORD_FUNCTION int starts_word(unsigned char before, unsigned char c)
{
    return is_space(before) && !is_space(c);
}
