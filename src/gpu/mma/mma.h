/* The host side of the mma engine. families.c chooses, engine.c loads, and launch.c runs. */
#ifndef RG_MMA_H
#define RG_MMA_H

#include "gpu/plan.h"
#include "mma/spec.h"

/* ---- families.c: the compiled shapes ---- */

extern const rg_family rg_mma_forward_family, rg_mma_dqdkdv_family, rg_mma_convert_family, rg_mma_dbias_family;

/* The variants for these facts. They are the same on every chip. */
rg_variant rg_mma_forward_variant(const rg_facts *facts, rg_tiling *tiling);
rg_variant rg_mma_dqdkdv_variant(const rg_facts *facts, rg_tiling *tiling);
rg_variant rg_mma_convert_variant(const rg_variant *dqdkdv);
rg_variant rg_mma_dbias_variant(const rg_variant *dqdkdv);

/* The size of one row of the sums of dQ. */
size_t rg_mma_sum_bytes(const rg_variant *dqdkdv);

/* ---- engine.c ---- */

/* The kernels of a plan. */
enum { RG_MMA_MAIN, RG_MMA_CONVERT, RG_MMA_DBIAS };

/* ---- launch.c ---- */

size_t rg_mma_workspace_size(const void *plan, const rg_call *call);
regard_status rg_mma_run(const void *plan, const rg_call *call);

/* ---- fp8.c: the compiled shapes for an FP8 q ---- */

extern const rg_family rg_mma_fp8_family;

rg_variant rg_mma_fp8_variant(const rg_facts *facts, rg_tiling *tiling);

#endif
