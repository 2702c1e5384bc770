/* The driver and the counters that `stand_in.py` links a probe with. Its NPU is at the other end
 * of `on_invoke`. Like the real one, it forgets the counters' settings unless they are enabled. */

#include <string.h>

#include "cache.h"
#include "pmu_ethosu.h"

int (*on_invoke)(const void *payload, int bytes, uint64_t *bases, const size_t *sizes, uint64_t *counts);
void (*on_cache)(int cleans, const void *address, size_t bytes);
int power_requests, first_trial;

static struct {
    uint32_t enabled, types[4], events[4];
    uint64_t cycles;
} pmu;

int ethosu_invoke_v3(struct ethosu_driver *drv, const void *payload, const int bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user_arg)
{
    uint64_t counts[5] = { 0 };
    (void)drv, (void)user_arg;
    const int status = count == 3 ? on_invoke(payload, bytes, bases, sizes, counts) : -1;
    if (power_requests == 0) {
        memset(&pmu, 0, sizeof pmu);
    }
    pmu.cycles += pmu.enabled & ETHOSU_PMU_CCNT_Msk ? counts[0] : 0;
    for (int i = 0; i < 4; i++) {
        pmu.events[i] += pmu.enabled >> i & 1 && pmu.types[i] ? (uint32_t)counts[pmu.types[i]] : 0;
    }
    return status;
}

void ETHOSU_PMU_Enable(struct ethosu_driver *drv)
{
    (void)drv;
    if (power_requests++ == 0) {
        memset(&pmu, 0, sizeof pmu);
    }
}

void ETHOSU_PMU_Disable(struct ethosu_driver *drv) { (void)drv, power_requests--; }
void ETHOSU_PMU_Set_EVTYPER(struct ethosu_driver *drv, uint32_t n, enum ethosu_pmu_event_type type) { (void)drv, pmu.types[n] = type; }
void ETHOSU_PMU_CNTR_Enable(struct ethosu_driver *drv, uint32_t mask) { (void)drv, pmu.enabled |= mask; }
void ETHOSU_PMU_CYCCNT_Reset(struct ethosu_driver *drv) { (void)drv, pmu.cycles = 0; }
void ETHOSU_PMU_EVCNTR_ALL_Reset(struct ethosu_driver *drv) { (void)drv, memset(pmu.events, 0, sizeof pmu.events); }
uint64_t ETHOSU_PMU_Get_CCNTR(struct ethosu_driver *drv) { return (void)drv, pmu.cycles; }
uint32_t ETHOSU_PMU_Get_EVCNTR(struct ethosu_driver *drv, uint32_t n) { return (void)drv, pmu.events[n]; }

void cache_clean(const void *address, size_t bytes) { on_cache(1, address, bytes); }
void cache_invalidate(const void *address, size_t bytes) { on_cache(0, address, bytes); }
