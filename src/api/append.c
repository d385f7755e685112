#include "cpu/append.h"
#include "gpu/append.h"
#include "gpu/faults.h"
#include "problem/append.h"
#include "problem/error.h"

regard_status regard_append(const regard_append_args *args) {
    regard_append_args checked;
    AppendParams params;
    RG_TRY(rg_read_append(args, &checked, &params));
    if (checked.device_type == REGARD_CPU) return rg_cpu_append(&checked.run, &params);
    RG_TRY(rg_gpu_take_fault(checked.device_index));
    return rg_gpu_append(checked.device_index, checked.run.stream, &params);
}
