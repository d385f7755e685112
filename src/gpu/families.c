#include "gpu/blackwell/blackwell.h"
#include "gpu/decode/decode.h"
#include "gpu/hopper/hopper.h"
#include "gpu/mma/mma.h"
#include "gpu/schedule.h"

const rg_family *const rg_families[] = {
    &rg_hopper_forward_family,
    &rg_hopper_fp8_family,
    &rg_hopper_backward_family,
    &rg_hopper_key_gradients_family,
    &rg_hopper_query_gradients_family,
    &rg_hopper_sum_parts_family,
    &rg_mma_forward_family,
    &rg_mma_fp8_family,
    &rg_mma_dqdkdv_family,
    &rg_mma_convert_family,
    &rg_mma_dbias_family,
    &rg_schedule_family,
    &rg_ograd_family,
    &rg_sum_sinks_family,
    &rg_decode_family,
    &rg_combine_family,
    &rg_merge_family,
    &rg_blackwell_100_family,
    &rg_blackwell_107_family,
    NULL,
};
