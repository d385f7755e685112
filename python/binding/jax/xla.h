/* The part of the binary interface of XLA's FFI that the handlers use, so that a build needs no JAX.
 * tests/jax/test_interface.py holds each offset and number to the header of the installed jaxlib. */
#ifndef RG_XLA_H
#define RG_XLA_H

#include <stddef.h>
#include <stdint.h>

/* XLA serves a version for at least a year after the next has come, and refuses a handler whose version it has left. */
enum { RG_XLA_MAJOR_VERSION = 0, RG_XLA_MINOR_VERSION = 3 };

enum { RG_XLA_BOOL = 1, RG_XLA_INT32 = 4, RG_XLA_INT64 = 5, RG_XLA_UINT8 = 6, RG_XLA_UINT32 = 8 };
enum { RG_XLA_F16 = 10, RG_XLA_F32 = 11, RG_XLA_F64 = 12, RG_XLA_BF16 = 16, RG_XLA_E5M2 = 19, RG_XLA_E4M3 = 20 };
enum { RG_XLA_INVALID = 3, RG_XLA_EXHAUSTED = 8, RG_XLA_UNIMPLEMENTED = 12, RG_XLA_INTERNAL = 13 };
enum { RG_XLA_ARRAY = 1, RG_XLA_SCALAR = 3, RG_XLA_TEXT = 4 };
enum { RG_XLA_INITIALIZE = 2, RG_XLA_EXECUTE = 3 };
enum { RG_XLA_ASKS_FOR_METADATA = 1 };
enum { RG_XLA_MAY_BE_CAPTURED = 1 };

typedef struct rg_xla_error rg_xla_error;

typedef struct {
    size_t size;
    struct rg_xla_extension *extension;
} rg_xla_head;

typedef struct {
    rg_xla_head head;
    int32_t major, minor;
} rg_xla_version;

typedef struct {
    size_t size;
    rg_xla_version version;
    uint32_t traits;
    int64_t state_type;
} rg_xla_metadata;

typedef struct rg_xla_extension {
    size_t size;
    int32_t kind;
    struct rg_xla_extension *next;
    rg_xla_metadata *metadata; /* only if its kind is RG_XLA_ASKS_FOR_METADATA */
} rg_xla_extension;

/* ---- What a handler may ask of XLA ---- */

typedef struct {
    rg_xla_head head;
    const char *message;
    int32_t code;
} rg_xla_failure;

typedef struct {
    rg_xla_head head;
    void *context;
    void *stream;
} rg_xla_stream_query;

typedef struct {
    rg_xla_head head;
    void *context;
    int32_t ordinal;
} rg_xla_device_query;

typedef struct {
    rg_xla_head head;
    rg_xla_version version;
    const void *internals;
    rg_xla_error *(*make_error)(rg_xla_failure *failure);
    void (*unused_after_error[3])(void);
    rg_xla_error *(*find_stream)(rg_xla_stream_query *query);
    void (*unused_after_stream[12])(void);
    rg_xla_error *(*find_device)(rg_xla_device_query *query);
} rg_xla_api;

/* ---- One call ---- */

/* Contiguous, with its last axis innermost. */
typedef struct {
    rg_xla_head head;
    int32_t dtype;
    void *data;
    int64_t rank;
    const int64_t *sizes;
} rg_xla_buffer;

typedef struct {
    rg_xla_head head;
    int64_t count;
    const int32_t *kinds;
    rg_xla_buffer **items;
} rg_xla_buffers;

typedef struct {
    const char *start; /* has no NUL at its end */
    size_t length;
} rg_xla_text;

typedef struct {
    int32_t dtype;
    const void *value;
} rg_xla_scalar;

typedef struct {
    int32_t dtype;
    size_t count;
    const void *values;
} rg_xla_array;

typedef struct {
    rg_xla_head head;
    int64_t count;
    const int32_t *kinds;
    rg_xla_text **names;
    void **values; /* by its kind, each is an rg_xla_array, an rg_xla_scalar or an rg_xla_text */
} rg_xla_attributes;

typedef struct {
    rg_xla_head head;
    const rg_xla_api *api;
    void *context;
    int32_t stage;
    rg_xla_buffers operands, results;
    rg_xla_attributes attributes;
} rg_xla_frame;

/* Returns NULL for success. */
typedef rg_xla_error *rg_xla_handler(rg_xla_frame *frame);

#endif
