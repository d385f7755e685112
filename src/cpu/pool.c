/* One pool serves every caller. Its threads start on first need, sleep when idle, and last as long as the process. */
#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

#include "cpu/quota.h"

/* Waking a sleeping thread takes about as long as this, so a thread watches for that long before it sleeps. */
enum { WATCH_NANOSECONDS = 50000 };

/* One parallel_for. It lives on its caller's stack, and is listed while it has tasks that nobody has taken. */
typedef struct request {
    regard_task task;
    void *context;
    int64_t count, taken;
    atomic_int running;
    struct request *next;
} request;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    request *requests;
    atomic_int idle; /* whether `requests` is empty, for those who watch without the lock */
    int64_t threads;
    bool survives_fork;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 1, 0, false};

int rg_online_cores(void) {
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 1 ? (int)online : 1;
}

static int allowed_cores(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return rg_online_cores();
}

int rg_available_cores(void) {
    int allowed = allowed_cores(), quota = rg_quota_cores();
    return quota < allowed ? quota : allowed;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Lets go of the lock for a moment, or until `value` is 0. */
static void watch(atomic_int *value) {
    if (!atomic_load(value)) return;
    pthread_mutex_unlock(&pool.lock);
    int64_t deadline = nanoseconds() + WATCH_NANOSECONDS;
    while (atomic_load(value) && nanoseconds() < deadline) continue;
    pthread_mutex_lock(&pool.lock);
}

/* Entered and left with the lock held. */
static void run_next_task(request *work) {
    int64_t index = work->taken++;
    if (work->taken == work->count) {
        request **link = &pool.requests;
        while (*link != work) link = &(*link)->next;
        *link = work->next;
        pool.idle = !pool.requests;
    }
    work->running++;
    pthread_mutex_unlock(&pool.lock);
    work->task(work->context, index, index + 1);
    pthread_mutex_lock(&pool.lock);
    if (--work->running == 0) pthread_cond_broadcast(&pool.finished);
}

static void *serve(void *unused) {
    (void)unused;
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        watch(&pool.idle);
        while (!pool.requests) pthread_cond_wait(&pool.posted, &pool.lock);
        run_next_task(pool.requests);
    }
    return NULL;
}

/* The child of a fork has none of the threads, and none of the callers whose requests are listed. */
static void forget_threads(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pthread_cond_init(&pool.finished, NULL);
    pool.requests = NULL;
    pool.idle = 1;
    pool.threads = 0;
}

__attribute__((constructor)) static void prepare_for_fork(void) {
    pool.survives_fork = pthread_atfork(NULL, NULL, forget_threads) == 0;
}

/* They block the signals that are sent to the process, which belong to the host's own threads. */
static void start_threads(int64_t wanted) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    for (pthread_t thread; pool.threads < wanted && pthread_create(&thread, NULL, serve, NULL) == 0; pool.threads++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* The calling thread works too, so this finishes even if no other thread can be started. */
static void run_on_pool(int64_t count, regard_task task, void *context) {
    request work = {task, context, count, 0, 0, NULL};
    pthread_mutex_lock(&pool.lock);
    if (pool.threads < count - 1) start_threads(count - 1);
    work.next = pool.requests;
    pool.requests = &work;
    pool.idle = 0;
    for (int64_t i = 1; i < count; i++) pthread_cond_signal(&pool.posted);
    while (work.taken < count) run_next_task(&work);
    watch(&work.running);
    while (work.running) pthread_cond_wait(&pool.finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock); // NOLINT(clang-analyzer-core.StackAddressEscape): its last task unlisted `work`
}

void rg_run_tasks(const regard_resources *run, int64_t count, regard_task task, void *context) {
    if (count > 1 && run->parallel_for)
        run->parallel_for(run->pool, count, task, context);
    else if (count > 1 && pool.survives_fork)
        run_on_pool(count, task, context);
    else
        task(context, 0, count);
}
