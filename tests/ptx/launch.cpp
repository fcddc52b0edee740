// Runs one launch of a translated kernel, on threads that nothing orders among themselves.
//
// Arguments: BASE BYTES PARAMETER BLOCKS THREADS WORKERS LINES. The input is the memory at BASE, and
// then the rights to each of its bytes. The output is "started\n", the memory afterwards, and for
// each line number below LINES a byte that says whether that line touched memory.
#include "launch.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static u64 base, size, parameter, blocks, threads, workers, lines;
static u8 *memory, *granted, *reached;
// With one barrier for both, a worker that woke late would count as later than those that had ended.
static pthread_barrier_t start, end;

void fault(const char* what, u64 value, int line) {
    fprintf(stderr, "kernel.ptx:%d: %s %#llx\n", line, what, (unsigned long long)value);
    _exit(1);
}

// ThreadSanitizer is kept out, since only the kernel's own accesses are in question.
__attribute__((no_sanitize("thread"))) void* locate(u64 address, u32 bytes, u8 rights, int line) {
    if (address % bytes) fault("a misaligned access at", address, line);
    const u64 offset = address - base;
    for (u32 n = 0; n < bytes; n++) {
        if (offset >= size || n >= size - offset || (granted[offset + n] & rights) != rights) {
            fault("an access out of range at", address, line);
        }
    }
    __atomic_store_n(&reached[line], 1, __ATOMIC_RELAXED);
    return memory + offset;
}

// All workers outlive the launch, since one that took the place of another would count as later.
static void* work(void* first) {
    pthread_barrier_wait(&start);
    for (u64 n = u64(first); n < blocks * threads; n += workers) {
        kernel(n / threads, n % threads, parameter);
    }
    pthread_barrier_wait(&end);
    return nullptr;
}

static void require(bool done, const char* what) {
    if (done) return;
    fprintf(stderr, "cannot %s\n", what);
    _exit(2);
}

int main(int, char** arguments) {
    require(write(STDOUT_FILENO, "started\n", 8) == 8, "write");
    u64* const settings[] = {&base, &size, &parameter, &blocks, &threads, &workers, &lines};
    for (u64* setting : settings) *setting = strtoull(*++arguments, nullptr, 10);
    memory = static_cast<u8*>(malloc(2 * size));
    granted = memory + size;
    reached = static_cast<u8*>(calloc(lines, 1));
    require(fread(memory, 2, size, stdin) == size, "read the memory");

    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 20);
    pthread_barrier_init(&start, nullptr, workers);
    pthread_barrier_init(&end, nullptr, workers);
    pthread_t* const pool = new pthread_t[workers];
    for (u64 n = 0; n < workers; n++) {
        require(pthread_create(&pool[n], &small, work, (void*)n) == 0, "start a thread");
    }
    for (u64 n = 0; n < workers; n++) pthread_join(pool[n], nullptr);
    fwrite(memory, 1, size, stdout);
    fwrite(reached, 1, lines, stdout);
}
