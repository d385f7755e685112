/* Memory that the host reads and writes while a kernel runs. Each access moves its eight aligned bytes as one. */
#ifndef PTX_HOST_MEMORY_H
#define PTX_HOST_MEMORY_H

#include "math/language.h"

INLINE u64 host_load_acquire(const u64 *word) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

/* Whoever sees the value sees this thread's earlier stores. */
INLINE void host_store_release(u64 *word, u64 value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

#endif
