/* The pipe to `tests/support/target.py`, and the driver whose NPU is at its other end.
 * Its cache hooks do nothing. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cache.h"
#include "ethosu_driver.h"

enum { RESULT, INVOKE, INPUT_ROWS, OUTPUT_ROWS }; /* what this end has to say */

struct ethosu_driver {
    void *fast_memory;
    size_t fast_memory_size;
};

static void put(const void *data, size_t bytes)
{
    if (fwrite(data, 1, bytes, stdout) != bytes) {
        abort();
    }
}

static void get(void *data, size_t bytes)
{
    fflush(stdout);
    if (fread(data, 1, bytes, stdin) != bytes) {
        exit(0);
    }
}

static void put_word(int32_t word)
{
    put(&word, sizeof word);
}

static int32_t get_word(void)
{
    int32_t word;
    get(&word, sizeof word);
    return word;
}

static void put_block(const void *data, size_t bytes)
{
    put_word((int32_t)bytes);
    put(data, bytes);
}

enum { LINE = 32, NEIGHBOUR = 16 };

static struct {
    uint8_t *seen;   /* the window, as the CPU sees it */
    uint8_t *filled; /* each line as it was last filled or cleaned; it is dirty if that differs */
    uint8_t *memory; /* as the NPU sees it */
    size_t bytes, constant_bytes;
    uint8_t *before, *after; /* the variables on either side of the arena */
    uint8_t calls;
    int line_operations;
} cache;

/* An arena behind the cache, `misalignment` bytes into a line, between two busy variables. */
static inline uint8_t *cached_arena(size_t bytes, size_t misalignment, size_t constant_bytes)
{
    cache.bytes = (bytes / LINE + 4) * LINE;
    cache.seen = (uint8_t *)memset(aligned_alloc(LINE, cache.bytes), 0, cache.bytes);
    cache.filled = (uint8_t *)calloc(cache.bytes, 1);
    cache.memory = (uint8_t *)calloc(cache.bytes, 1);
    cache.constant_bytes = constant_bytes;
    cache.before = cache.seen + LINE + misalignment - NEIGHBOUR;
    cache.after = cache.before + NEIGHBOUR + bytes;
    return cache.before + NEIGHBOUR;
}

static int is_cached(uintptr_t address)
{
    return address - (uintptr_t)cache.seen < cache.bytes;
}

static uint8_t *for_npu(uintptr_t address)
{
    return is_cached(address) ? cache.memory + (address - (uintptr_t)cache.seen) : (uint8_t *)address;
}

static void write_back(size_t line)
{
    if (memcmp(cache.seen + line, cache.filled + line, LINE) != 0) {
        memcpy(cache.memory + line, memcpy(cache.filled + line, cache.seen + line, LINE), LINE);
    }
}

static void refill(size_t line)
{
    memcpy(cache.seen + line, memcpy(cache.filled + line, cache.memory + line, LINE), LINE);
}

static void on_lines(void (*operation)(size_t), const void *address, size_t bytes)
{
    for (uintptr_t at = (uintptr_t)address / LINE * LINE; at < (uintptr_t)address + bytes; at += LINE) {
        cache.line_operations++;
        if (is_cached(at)) {
            operation(at - (uintptr_t)cache.seen);
        }
    }
}

void cache_clean(const void *address, size_t bytes)
{
    on_lines(write_back, address, bytes);
}

void cache_invalidate(const void *address, size_t bytes)
{
    on_lines(refill, address, bytes);
}

/* Aborts if a write to the arena's neighbours has been lost. */
static void check_neighbours(void)
{
    for (int i = 0; cache.bytes && i < NEIGHBOUR; i++) {
        if (cache.before[i] != cache.calls || cache.after[i] != cache.calls) {
            abort();
        }
    }
}

static void write_neighbours(void)
{
    if (cache.bytes) {
        cache.calls++;
        memset(cache.before, cache.calls, NEIGHBOUR);
        memset(cache.after, cache.calls, NEIGHBOUR);
    }
}

/* While the NPU runs, an interrupt writes to the neighbours, and every dirty line is evicted. */
static void disturb_cache(void)
{
    check_neighbours();
    write_neighbours();
    for (size_t line = 0; line < cache.bytes; line += LINE) {
        write_back(line);
    }
    write_neighbours(); /* so that they are dirty as the call returns */
}

/* Code that maintains the cache itself says that its regions are empty. */
static size_t region_bytes(const uint64_t *bases, const size_t *sizes, int index)
{
    if (sizes[index] != 0 || index > 1) {
        return sizes[index];
    }
    if (index == 0) {
        return cache.constant_bytes;
    }
    const uintptr_t end = sizes[2] && is_cached(bases[2]) ? bases[2] : (uintptr_t)cache.after;
    return end - bases[1];
}

/* Refuses what the real driver refuses. The sanitizer sees every byte of every region read. */
int ethosu_invoke_v3(struct ethosu_driver *drv, const void *payload, const int payload_size,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user_arg)
{
    (void)user_arg;
    if (count > 8 || (uintptr_t)payload % 16 != 0 || payload_size % 4 != 0) {
        return -1;
    }
    if (drv->fast_memory != NULL && count > 2) {
        if (sizes[2] > drv->fast_memory_size) {
            return -1;
        }
        bases[2] = (uintptr_t)drv->fast_memory;
    }
    for (int i = 0; i < count; i++) {
        if (bases[i] % 16 != 0) {
            return -1;
        }
    }
    put_word(INVOKE);
    put_block(for_npu((uintptr_t)payload), (size_t)payload_size);
    put_word(count);
    for (int i = 0; i < count; i++) {
        put_block(for_npu(bases[i]), region_bytes(bases, sizes, i));
        cache.line_operations += (int)(2 * sizes[i] / LINE); /* what hooks would have cost */
    }
    for (int i = 1; i < count; i++) {
        get(for_npu(bases[i]), region_bytes(bases, sizes, i));
    }
    disturb_cache();
    return get_word();
}
