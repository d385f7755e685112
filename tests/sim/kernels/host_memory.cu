#include "test.h"

TEST(host_words, 32) {
    host_store_release((u64 *)params.out + thread_index(),
                       host_load_acquire((const u64 *)params.a + 31 - thread_index()));
}
