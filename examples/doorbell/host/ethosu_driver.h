/* Stands in for the header of Arm's driver. */

#ifndef ETHOSU_DRIVER_H
#define ETHOSU_DRIVER_H

#include <stddef.h>
#include <stdint.h>

struct ethosu_driver;

int ethosu_invoke_v3(struct ethosu_driver *npu, const void *commands, const int command_bytes,
    uint64_t *const bases, const size_t *sizes, const int regions, void *user);

#endif
