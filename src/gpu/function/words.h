/* What a run gives a printed function. Its tables lie at the start of the workspace. */
#ifndef RG_GPU_FUNCTION_WORDS_H
#define RG_GPU_FUNCTION_WORDS_H

#include "gpu/function/printed.h"
#include "gpu/gpu_call.h"

/* The first thing to take from a run's arena. It takes nothing if there is no function. */
void rg_take_function_memory(const rg_printed *printed, const regard_problem *p, rg_arena *arena);

/* Of the largest table. */
int64_t rg_most_table_entries(const rg_printed *printed, const regard_problem *p);

/* Fills rg_padded_words of them. */
void rg_fill_words(const rg_printed *printed, const rg_call *call, FunctionWord *words);

#endif
