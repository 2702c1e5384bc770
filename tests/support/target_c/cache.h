/* A write-back data cache at its most hostile, between the program's memory and the NPU's.
 *
 * It holds every line of one window at all times, so a line is stale until it is invalidated. A
 * dirty line is hidden from the NPU, and is then evicted over whatever the NPU wrote. Memory
 * outside the window is not cached. `link.h` has the code.
 */

#include <stddef.h>

void cache_clean(const void *address, size_t bytes);
void cache_invalidate(const void *address, size_t bytes);
