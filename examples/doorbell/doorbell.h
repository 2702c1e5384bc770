/* The doorbell, apart from its board. */

#ifndef DOORBELL_H
#define DOORBELL_H

#include <stddef.h>
#include <stdint.h>

#include "ethosu_driver.h"

/* Each returns 0, or an APP_ERROR. */
int doorbell_start(struct ethosu_driver *npu);
/* Makes one call of the driver, for the most urgent model that is due and may run. */
int doorbell_poll(struct ethosu_driver *npu, uint64_t now_us);

/* The board supplies these. `requested_us` is when the model's turn fell due. */
void board_capture(const char *model, void *input, size_t bytes);
void board_report(const char *model, const int8_t *scores, uint64_t requested_us);

#endif
