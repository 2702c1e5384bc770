/* Firmware that calls the functions of app.c as `tests/support/applications.py` tells it to.
 * MODELS is X(name) for each. */

#include "app.h"
#include "link.h"

enum { INIT, SELF_TEST, INPUT, OUTPUT, STEP, PEEK, POKE };

#define X(name) { app_##name##_input, app_##name##_output, app_##name##_step, 0 },
static struct {
    void *(*input)(void *, int), *(*output)(void *, int);
    int (*step)(struct ethosu_driver *, void *, int *);
    int position;
} models[] = { MODELS };

static int obey(struct ethosu_driver *npu, uint8_t *arena)
{
    const int request = get_word(), first = get_word(), second = get_word();
    switch (request) {
    case INIT:
        return app_init(npu, arena);
    case SELF_TEST:
        return app_self_test(npu, arena);
    case INPUT:
        return (int)((uint8_t *)models[first].input(arena, second) - arena);
    case OUTPUT:
        return (int)((uint8_t *)models[first].output(arena, second) - arena);
    case STEP:
        return models[first].step(npu, arena, &models[first].position);
    case PEEK:
        put(arena + first, (size_t)second);
        return 0;
    default:
        get(arena + first, (size_t)second);
        return 0;
    }
}

int main(void)
{
    static struct ethosu_driver npu;
    uint8_t *const arena = cached_arena(APP_ARENA_BYTES, 16, APP_CONSTANT_BYTES);
    npu.fast_memory_size = APP_FAST_MEMORY_BYTES;
    npu.fast_memory = npu.fast_memory_size ? aligned_alloc(16, npu.fast_memory_size) : NULL;
    for (;;) {
        const int result = obey(&npu, arena);
        check_neighbours();
        put_word(RESULT);
        put_word(result);
    }
}
