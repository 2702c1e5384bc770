/* Firmware that calls the functions of net.c as `tests/support/target.py` tells it to. */

#include "link.h"
#include "net.h"

enum { INIT, RUN, SELF_TEST, INPUT, OUTPUT, PEEK, POKE, STEP, LINE_OPERATIONS }; /* what the other end asks for */

#ifdef NET_STREAMED_INPUT
static int read_rows(void *user, int first_row, int rows, void *data)
{
    put_word(INPUT_ROWS);
    put_word(first_row);
    put_word(rows);
    get(data, (size_t)rows * NET_INPUT_ROW_BYTES);
    return get_word() + *(int *)user;
}
#else
#define read_rows NULL
#endif

#ifdef NET_STREAMED_OUTPUT
static int write_rows(void *user, int first_row, int rows, void *data)
{
    put_word(OUTPUT_ROWS);
    put_word(first_row);
    put_word(rows);
    put(data, (size_t)rows * NET_OUTPUT_ROW_BYTES);
    memset(data, 0x5a, (size_t)rows * NET_OUTPUT_ROW_BYTES); /* it has worked on them in place */
    return get_word() + *(int *)user;
}
#else
#define write_rows NULL
#endif

static int run(struct ethosu_driver *npu, void *arena)
{
#if defined(NET_STREAMED_INPUT) || defined(NET_STREAMED_OUTPUT)
    int zero = 0;
    return net_run_rows(npu, arena, read_rows, write_rows, &zero);
#else
    return net_run(npu, arena);
#endif
}

static int step(struct ethosu_driver *npu, void *arena, int *position)
{
#if defined(NET_STREAMED_INPUT) || defined(NET_STREAMED_OUTPUT)
    int zero = 0;
    return net_step_rows(npu, arena, position, read_rows, write_rows, &zero);
#else
    return net_step(npu, arena, position);
#endif
}

static int offset_in(const uint8_t *arena, const void *place)
{
    return place == NULL ? -1 : (int)((const uint8_t *)place - arena);
}

static int obey(struct ethosu_driver *npu, uint8_t *arena)
{
    static int position;
    const int request = get_word(), argument = get_word();
    switch (request) {
    case INIT:
        return net_init(npu, arena + argument);
    case RUN:
        return run(npu, arena + argument);
    case SELF_TEST:
        return net_self_test(npu, arena + argument);
    case INPUT:
        return offset_in(arena, net_input(arena, argument));
    case OUTPUT:
        return offset_in(arena, net_output(arena, argument));
    case STEP:
        position += argument;
        return step(npu, arena, &position);
    case LINE_OPERATIONS:
        return cache.line_operations;
    case PEEK:
        put(arena, NET_ARENA_BYTES);
        return 0;
    default:
        get(arena + argument, (size_t)get_word());
        return 0;
    }
}

int main(void)
{
    static struct ethosu_driver npu;
    static uint8_t *arena;
    const int misalignment = get_word();
    arena = misalignment < 0 ? (uint8_t *)aligned_alloc(16, NET_ARENA_BYTES)
                             : cached_arena(NET_ARENA_BYTES, (size_t)misalignment, NET_CONSTANT_BYTES);
    npu.fast_memory_size = (size_t)get_word();
    npu.fast_memory = npu.fast_memory_size ? aligned_alloc(16, npu.fast_memory_size) : NULL;
    for (;;) {
        const int result = obey(&npu, arena);
        check_neighbours();
        put_word(RESULT);
        put_word(result);
    }
}
