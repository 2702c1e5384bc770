/* A scheduler without threads, which keeps the rules that the deadlines were proved under. */

#include "doorbell.h"

#include "app.h"

struct model {
    const char *name;
    uint32_t period_us;
    unsigned interrupts;
    size_t input_bytes;
    void *(*input)(void *arena, int index);
    void *(*output)(void *arena, int index);
    int (*step)(struct ethosu_driver *npu, void *arena, int *position);
};

#define MODEL(name, NAME)                                                                        \
    [APP_##NAME##_PRIORITY] = { #name, APP_##NAME##_PERIOD_US, APP_##NAME##_INTERRUPTS,          \
        APP_##NAME##_INPUT0_BYTES, app_##name##_input, app_##name##_output, app_##name##_step }

static const struct model models[APP_MODELS] = {
    MODEL(wake, WAKE),
    MODEL(person, PERSON),
    MODEL(parcel, PARCEL),
};

static _Alignas(16) uint8_t arena[APP_ARENA_BYTES];
static uint64_t due_us[APP_MODELS];
static int positions[APP_MODELS];
static unsigned in_turn; /* a bit for each model that has begun its turn */

int doorbell_start(struct ethosu_driver *npu)
{
    const int status = app_self_test(npu, arena);
    return status != 0 ? status : app_init(npu, arena);
}

static int advance(struct ethosu_driver *npu, int index)
{
    const struct model *model = &models[index];
    if (!(in_turn & 1u << index)) {
        in_turn |= 1u << index;
        board_capture(model->name, model->input(arena, 0), model->input_bytes);
    }
    const int status = model->step(npu, arena, &positions[index]);
    if (status == APP_MORE) {
        return 0;
    }
    if (status == 0) {
        board_report(model->name, (const int8_t *)model->output(arena, 0), due_us[index]);
    }
    in_turn &= ~(1u << index);
    due_us[index] += model->period_us;
    return status;
}

int doorbell_poll(struct ethosu_driver *npu, uint64_t now_us)
{
    for (int index = 0; index < APP_MODELS; index++) {
        const int may_begin = due_us[index] <= now_us && !(in_turn & ~models[index].interrupts);
        if (may_begin || in_turn & 1u << index) {
            return advance(npu, index);
        }
    }
    return 0;
}
