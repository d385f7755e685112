/* The part of DLPack 1.3's binary interface that the binding reads. */
#ifndef RG_EXCHANGE_H
#define RG_EXCHANGE_H

#include <stdint.h>

enum { RG_DL_MAJOR_VERSION = 1 };
enum { RG_DL_CPU = 1, RG_DL_CUDA = 2, RG_DL_PINNED_HOST = 3 };
enum { RG_DL_INT = 0, RG_DL_UINT = 1, RG_DL_FLOAT = 2, RG_DL_BFLOAT = 4, RG_DL_BOOL = 6 };
enum { RG_DL_E4M3 = 10, RG_DL_E5M2 = 12 };

typedef struct {
    void *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} rg_dl_tensor;

/* What torch.Tensor.__dlpack_c_exchange_api__ points to. Its functions return 0, or set a Python exception. */
typedef struct {
    uint32_t major_version, minor_version;
    const void *older_version;
    void (*unused[3])(void);
    int (*borrow_tensor)(void *object, rg_dl_tensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} rg_dl_exchange;

#endif
