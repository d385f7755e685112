#include "cpu/merge.h"
#include "gpu/decode/decode.h"
#include "gpu/faults.h"
#include "problem/error.h"
#include "problem/validate.h"

regard_status regard_merge(const regard_merge_args *args) {
    regard_merge_args checked;
    RG_TRY(rg_read_merge(args, &checked));
    if (checked.device_type == REGARD_CPU) return rg_cpu_merge(&checked);
    RG_TRY(rg_gpu_take_fault(checked.device_index));
    return rg_gpu_merge(&checked);
}
