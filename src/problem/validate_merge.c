#include "problem/dtype.h"
#include "problem/engine.h"
#include "problem/error.h"
#include "problem/operand.h"
#include "problem/sized.h"
#include "problem/validate.h"

typedef struct {
    const char *name;
    regard_tensor *tensor;
} operand;

/* Of two normalised tensors of one shape. */
static bool is_same(const regard_tensor *a, const regard_tensor *b) {
    return a->data == b->data && a->dtype == b->dtype && a->batch_stride == b->batch_stride &&
           a->token_stride == b->token_stride && a->head_stride == b->head_stride && a->dim_stride == b->dim_stride;
}

/* Two inputs and their output. An input that is the output itself leaves no view, so that the two may overlap. */
static regard_status add_three(rg_views *views, const operand three[3], rg_shape shape, uint32_t dtypes,
                               unsigned role) {
    RG_TRY(rg_add_tensor(views, three[2].name, three[2].tensor, shape, dtypes, role | RG_WRITTEN));
    for (int i = 0; i < 2; i++) {
        int count = views->count;
        RG_TRY(rg_add_tensor(views, three[i].name, three[i].tensor, shape, dtypes, role & ~(unsigned)RG_OPTIONAL));
        if (is_same(three[i].tensor, three[2].tensor)) views->count = count;
    }
    return REGARD_OK;
}

regard_status rg_read_merge(const regard_merge_args *given, regard_merge_args *args) {
    RG_TRY(rg_read_sized("args", given, RG_SIZE_THROUGH(regard_merge_args, lse), sizeof *args, args));
    RG_TRY(rg_read_device(args->device_type, &args->device_index));
    RG_TRY(rg_check_size("batch", args->batch, 0));
    RG_TRY(rg_check_size("seq_q", args->seq_q, 0));
    RG_TRY(rg_check_size("heads_q", args->heads_q, 1));
    RG_TRY(rg_check_size("dim_v", args->dim_v, 1));

    bool is_f64 = args->o_a.dtype == REGARD_F64;
    uint32_t lse_dtypes = RG_DTYPE_BIT(is_f64 ? REGARD_F64 : REGARD_F32);
    uint32_t o_dtypes = is_f64 ? lse_dtypes : lse_dtypes | RG_HALF_DTYPES;
    const operand os[] = {{"o_a", &args->o_a}, {"o_b", &args->o_b}, {"o", &args->o}};
    const operand lses[] = {{"lse_a", &args->lse_a}, {"lse_b", &args->lse_b}, {"lse", &args->lse}};
    rg_shape shape = {{args->batch, args->seq_q, args->heads_q, args->dim_v}};
    rg_views views;
    views.count = 0;
    RG_TRY(rg_check_elements("o", shape));
    RG_TRY(add_three(&views, os, shape, o_dtypes, RG_HAS_HEAD_DIM));
    shape.sizes[RG_DIM] = 1;
    RG_TRY(add_three(&views, lses, shape, lse_dtypes, RG_OPTIONAL));
    return rg_check_memory(&args->run, &views, 0);
}
