/* A board on the host. Its NPU is run.py, at the other end of standard input and output. */

#include <stdio.h>
#include <stdlib.h>

#include "app.h"
#include "doorbell.h"

enum { DURATION_US = 110000 };

static void send(const void *data, size_t bytes)
{
    const uint32_t length = (uint32_t)bytes;
    fwrite(&length, sizeof length, 1, stdout);
    fwrite(data, 1, bytes, stdout);
}

int ethosu_invoke_v3(struct ethosu_driver *npu, const void *commands, const int command_bytes,
    uint64_t *const bases, const size_t *sizes, const int regions, void *user)
{
    void *const arena = (void *)(uintptr_t)bases[1];
    (void)npu, (void)regions, (void)user;
    send(commands, (size_t)command_bytes);
    send((const void *)(uintptr_t)bases[0], sizes[0]);
    send(arena, sizes[1]);
    fflush(stdout);
    return fread(arena, 1, sizes[1], stdin) == sizes[1] ? 0 : -1;
}

void board_capture(const char *model, void *input, size_t bytes)
{
    (void)model;
    for (size_t i = 0; i < bytes; i++) {
        ((uint8_t *)input)[i] = (uint8_t)rand();
    }
}

void board_report(const char *model, const int8_t *scores, uint64_t requested_us)
{
    fprintf(stderr, "%3u ms: %-6s %4d %4d\n", (unsigned)(requested_us / 1000), model, scores[0], scores[1]);
}

/* The stand-in takes no true time, so each poll counts as half a millisecond. */
int main(void)
{
    int status = doorbell_start(NULL);
    fprintf(stderr, "Self-test: %d, in an arena of %d bytes\n", status, APP_ARENA_BYTES);
    for (uint64_t now_us = 0; status == 0 && now_us < DURATION_US; now_us += 500) {
        status = doorbell_poll(NULL, now_us);
    }
    return status != 0;
}
