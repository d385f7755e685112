/* Facts in words, for messages and explanations. Each function appends to the string in `text`, cut to fit. */
#ifndef RG_WORDS_H
#define RG_WORDS_H

#include "problem/facts.h"

enum { RG_FEATURE_COUNT = 17 };

/* What RG_ALIGNED asks of a tensor. */
#define RG_ALIGNED_RULE "a dense head dim, with an address and other strides that are multiples of 16 bytes, below 2^40"

void rg_append_format(char *text, size_t capacity, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* "f32, f16 or bf16", from RG_DTYPE_BITs. */
void rg_append_dtypes(char *text, size_t capacity, uint32_t dtypes);

/* "softcap, sinks" or "none", from rg_feature bits. */
void rg_append_features(char *text, size_t capacity, uint32_t features);

/* A few lines. */
void rg_append_facts(char *text, size_t capacity, const rg_facts *facts);

const char *rg_pass_name(int pass);
const char *rg_device_type_name(int device_type);

#endif
