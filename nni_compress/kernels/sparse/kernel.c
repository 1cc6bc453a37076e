/* Compute y = x W^T + b, for a sparse W in the layout that packing.py describes.
 *
 * packing.py defines the terms block, band, run and slice. A token is one input vector of x, and a
 * tile is a few tokens that are copied to scratch space and multiplied together (see tile.h).
 *
 * A value of W is a *word*: either a float, or four adjacent int8 weights. For the latter, x is
 * rounded to bytes on its way into the tile, and each four of those make a word too. So one layout
 * and one loop serve both, and only the instruction that multiplies differs.
 *
 * Corrupt index arrays can't cause an access outside the buffers: each block's start and each
 * slice's length are checked, and the scratch space has room for any row or column that fits in a
 * byte.
 */

#include "../common.h"

#define BLOCK_ROWS 256 /* as in packing.py */
#define BLOCK_COLUMNS 96
#define SLICE_ROWS 16
#define BYTE_VALUES 256
#define TILE_TOKENS 64 /* at most */

typedef int32_t Word __attribute__((may_alias));
typedef struct { uint8_t row, length; } Run;
typedef struct { const Run *runs; const Word *values; const uint8_t *columns; } Slice;

/* The fields up to `is_damaged` are the arguments, in order. x and y are [batches, tokens,
 * channels], or for floats with `channels_first` [batches, channels, tokens]. */
typedef struct {
    Call call;
    const float *x;
    float *y;
    const Word *values;
    const uint8_t *columns;
    const Run *runs;
    const uint64_t *starts;
    const float *bias;
    const float *weight_scales; /* NULL if W has floats, and then so are the next three */
    const int32_t *weight_sums;
    const float *factors, *input_range;
    size_t value_count, batches, tokens, inputs, outputs, channels_first;
    atomic_bool is_damaged, is_not_finite, lacks_memory;
    size_t stride; /* the tokens in a tile, with padding to whole vectors */
} Job;

/* One thread's scratch space, and the tokens that it holds. */
typedef struct {
    size_t batch, first, count;
    Word *inputs;                 /* [words][stride] */
    Word *sums;                   /* [BLOCK_ROWS][stride], all zero between bands */
    Word *lines;                  /* a few tokens as bytes, before they are transposed */
    float ranges[TILE_TOKENS][2]; /* the step and the zero point of each token */
} Tile;

/* The functions for one instruction set. Its `panel` is the most tokens in a tile. */
typedef struct {
    size_t lanes, panel;
    bool (*load_tile)(const Job *, Tile *);
    bool (*add_band)(const Job *, const Tile *, size_t band);
    void (*store_band)(const Job *, const Tile *, size_t band);
} Kernel;

static size_t words(const Job *job) {
    return job->weight_scales ? ceiling(job->inputs, QUAD) : job->inputs;
}

#define HAS_PORTABLE
#define PER_SET "sparse/tile.h"
#include "../each_set.h"

/* An item is one tile with one band. Tiles change least often, since each has to be loaded. */
static void multiply_bands(void *argument, size_t begin, size_t end) {
    Job *job = argument;
    const Kernel *kernel = kernels[job->call.instructions];
    const size_t stride = job->stride, tiles = ceiling(job->tokens, stride);
    const size_t bands = ceiling(job->outputs, BLOCK_ROWS), sums = BYTE_VALUES * stride;
    const size_t inputs = (words(job) + BYTE_VALUES) * stride;
    const size_t lines = job->weight_scales ? words(job) * kernel->lanes : 0;
    char *scratch = malloc((sums + inputs + lines) * sizeof(Word) + CACHE_LINE);
    if (!scratch) {
        job->lacks_memory = true;
        return;
    }
    Tile tile;
    tile.sums = memset(scratch + (-(uintptr_t)scratch) % CACHE_LINE, 0, sums * sizeof(Word));
    tile.inputs = tile.sums + sums;
    tile.lines = tile.inputs + inputs;

    for (size_t item = begin; item < end && !job->is_damaged && !job->is_not_finite; item++) {
        size_t band = item % bands;
        tile.batch = item / bands / tiles;
        tile.first = item / bands % tiles * stride;
        tile.count = least(stride, job->tokens - tile.first);
        if ((item == begin || band == 0) && !kernel->load_tile(job, &tile)) job->is_not_finite = true;
        else if (!kernel->add_band(job, &tile, band)) job->is_damaged = true;
        else kernel->store_band(job, &tile, band);
    }
    free(scratch);
}

/* Return False if the input has NaN or infinity and is to be rounded, since no byte stands for it. */
static PyObject *multiply(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    Job job = {0};
    if (!parse(&job, offsetof(Job, is_damaged), given, count)) return NULL;
    if (!job.batches || !job.tokens) return PyBool_FromLong(1);
    /* Up to eight tokens would leave half of each wide vector empty. Only VNNI makes up for that. */
    bool is_wide = kernels[job.call.instructions]->lanes > 8;
    bool uses_vnni = job.weight_scales && job.call.instructions == AVX512_VNNI;
    if (is_wide && !uses_vnni && job.tokens > 1 && job.tokens <= 8) job.call.instructions = AVX2;

    const Kernel *kernel = kernels[job.call.instructions];
    size_t even = ceiling(job.tokens, ceiling(job.tokens, kernel->panel));
    job.stride = job.tokens == 1 ? 1 : ceiling(even, kernel->lanes) * kernel->lanes;
    size_t items = job.batches * ceiling(job.tokens, job.stride) * ceiling(job.outputs, BLOCK_ROWS);
    Py_BEGIN_ALLOW_THREADS
    share(multiply_bands, &job, items, job.call);
    Py_END_ALLOW_THREADS
    if (job.lacks_memory) return PyErr_NoMemory();
    if (job.is_damaged)
        return PyErr_Format(PyExc_ValueError, "the sparse weight's indices are damaged");
    return PyBool_FromLong(!job.is_not_finite);
}

static PyMethodDef methods[] = {
    {"multiply", (PyCFunction)(void (*)(void))multiply, METH_FASTCALL},
    {"geometry", geometry, METH_O},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    find_kernels();
    return create_module(&definition);
}
