/* The kernel for one instruction set. */

#define TILE_ROWS (LANES == 16 ? 6 : 5) /* with TILE_VECTORS, as many sums as the registers hold */
#define TILE_VECTORS (LANES == 16 ? 4 : 2)
#define PANEL (TILE_VECTORS * LANES)

#include "finishing.h"
#include "convolution.h"
#include "depthwise.h"
#include "expansion.h"

static const Kernel NAME(kernel) = {
    LANES, PANEL, NAME(round_lines), NAME(multiply_blocks), NAME(depthwise_strips),
    NAME(expand_rows), NAME(multiply_rows),
};
