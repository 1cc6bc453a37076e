/* Compute y = x W^T + b, for a sparse float32 W in the layout that packing.py describes.
 *
 * packing.py defines the terms block, band, run and slice. A token is one input vector of x, and a
 * tile is a few tokens that are copied to scratch space and multiplied together (see tile.h).
 *
 * Corrupt index arrays can't cause an access outside the buffers: each block's start and each
 * slice's length are checked, and the scratch space has room for any row or column that fits in a
 * byte. The caller must make sure that the addresses and sizes are right.
 */

#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define BLOCK_ROWS 256 /* as in packing.py */
#define BLOCK_COLUMNS 96
#define SLICE_ROWS 16
#define BYTE_VALUES 256
#define CACHE_LINE 64

typedef struct { uint8_t row, length; } Run;
typedef struct { const Run *runs; const float *values; const uint8_t *columns; } Slice;

/* The functions for one instruction set, with its floats per vector and most tokens per tile. */
typedef struct {
    size_t lanes, widest;
    void (*transpose)(const float *, size_t, float *, size_t, size_t, size_t);
    bool (*add_block)(Slice, size_t, const float *, float *, size_t);
} Kernel;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t ceiling(size_t a, size_t b) { return (a + b - 1) / b; }

#define NAME(f) f##_baseline /* SSE2 on x86-64, NEON on Arm */
#define TARGET
#define LANES 4
#define VECTORS 8
#include "tile.h"

#ifdef __x86_64__
#define NAME(f) f##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define VECTORS 8
#include "tile.h"

#define NAME(f) f##_avx512
#define TARGET __attribute__((target("avx512f,fma")))
#define LANES 16
#define VECTORS 4
#include "tile.h"
#endif

/* Return the kernel for the widest instruction set that the CPU has and `lanes` allows. AVX-512 is
 * skipped for 2 to 8 tokens, which would leave at least half of each vector empty. */
static const Kernel *choose_kernel(size_t tokens, size_t lanes) {
#ifdef __x86_64__
    bool is_filled = tokens == 1 || tokens > 8;
    if (lanes >= 16 && is_filled && __builtin_cpu_supports("avx512f")) return &kernel_avx512;
    if (lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &kernel_avx2;
#endif
    return &kernel_baseline;
}

/* One multiplication, which is divided into `parts` for the threads to share. x and y are
 * [batches, tokens, channels], or with `channels_first` [batches, channels, tokens]. */
typedef struct {
    const float *x, *bias, *values;
    float *y;
    const uint8_t *columns;
    const Run *runs;
    const uint64_t *starts;
    size_t value_count, batches, tokens, inputs, outputs, channels_first, parts;
    const Kernel *kernel;
    atomic_size_t next_part;
    atomic_bool is_damaged, lacks_memory;
} Job;

static void copy_rows(const float *from, size_t from_stride, float *to, size_t to_stride,
                      size_t rows, size_t columns) {
    for (size_t r = 0; r < rows; r++)
        memcpy(to + r * to_stride, from + r * from_stride, columns * sizeof(float));
}

/* Set `sums` to the bias plus the product of one band of W with one tile. `stride` is the tile's
 * width in tokens, with padding. Return false if the indices are corrupt. */
static bool multiply_band(const Job *job, size_t band, const float *tile, float *sums,
                          size_t stride) {
    size_t first = band * BLOCK_ROWS, blocks = ceiling(job->inputs, BLOCK_COLUMNS);
    for (size_t row = 0; row < least(BLOCK_ROWS, job->outputs - first); row++) {
        float bias = job->bias ? job->bias[first + row] : 0;
        for (size_t token = 0; token < stride; token++) sums[row * stride + token] = bias;
    }
    for (size_t index = 0; index < blocks; index++) {
        size_t block = band * blocks + index, start = job->starts[block];
        if (start > job->value_count) return false;
        Slice slice = {job->runs + block * BLOCK_ROWS, job->values + start, job->columns + start};
        const float *inputs = tile + index * BLOCK_COLUMNS * stride;
        if (!job->kernel->add_block(slice, job->value_count - start, inputs, sums, stride))
            return false;
    }
    return true;
}

/* Compute one part of the job. The work is the list of all (tile, band) pairs, ordered by tile.
 * Each part takes a contiguous range of that list, so that it seldom has to load a new tile. */
static void do_part(Job *job, size_t part) {
    const Kernel *kernel = job->kernel;
    const size_t tokens = job->tokens, inputs = job->inputs, outputs = job->outputs;
    size_t even = ceiling(tokens, ceiling(tokens, kernel->widest));
    size_t stride = tokens == 1 ? 1 : ceiling(even, kernel->lanes) * kernel->lanes;
    size_t tiles = ceiling(tokens, stride), bands = ceiling(outputs, BLOCK_ROWS);
    size_t pairs = job->batches * tiles * bands;
    size_t begin = pairs * part / job->parts, end = pairs * (part + 1) / job->parts;

    char *scratch = malloc((inputs + 2 * BYTE_VALUES) * stride * sizeof(float) + CACHE_LINE);
    if (!scratch) {
        job->lacks_memory = true;
        return;
    }
    float *sums = (float *)(scratch + (-(uintptr_t)scratch) % CACHE_LINE);
    float *tile = sums + BYTE_VALUES * stride;
    if (stride == 1) memset(tile + inputs, 0, BLOCK_COLUMNS * sizeof(float));

    for (size_t pair = begin; pair < end; pair++) {
        size_t band = pair % bands, batch = pair / bands / tiles;
        size_t token = pair / bands % tiles * stride;
        size_t count = least(stride, tokens - token), row = band * BLOCK_ROWS;
        size_t rows = least(BLOCK_ROWS, outputs - row);
        const float *x = job->x + batch * tokens * inputs;
        float *y = job->y + batch * tokens * outputs;

        if (pair == begin || band == 0) {
            if (count < stride) memset(tile, 0, inputs * stride * sizeof(float));
            if (job->channels_first) copy_rows(x + token, tokens, tile, stride, inputs, count);
            else kernel->transpose(x + token * inputs, inputs, tile, stride, count, inputs);
        }
        if (!multiply_band(job, band, tile, sums, stride)) {
            job->is_damaged = true;
            break;
        }
        if (job->channels_first)
            copy_rows(sums, stride, y + row * tokens + token, tokens, rows, count);
        else kernel->transpose(sums, stride, y + token * outputs + row, outputs, rows, count);
    }
    free(scratch);
}

static void work(void *argument) {
    Job *job = argument;
    for (size_t part; (part = job->next_part++) < job->parts;) do_part(job, part);
}

/* The type of GOMP_parallel, from the OpenMP runtime that torch has loaded. A separate thread pool
 * would compete with torch's threads, which busy-wait between operations. */
typedef void (*Parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);

static PyObject *multiply(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    enum { COUNT = 16 };
    size_t given[COUNT];
    if (count != COUNT) return PyErr_Format(PyExc_TypeError, "expected %d arguments", COUNT);
    for (int i = 0; i < COUNT; i++) given[i] = PyLong_AsSize_t(arguments[i]);
    if (PyErr_Occurred()) return NULL;
    Job job = {
        .x = (void *)given[0], .y = (void *)given[1], .bias = (void *)given[2],
        .values = (void *)given[3], .columns = (void *)given[4], .runs = (void *)given[5],
        .starts = (void *)given[6], .value_count = given[7],
        .batches = given[8], .tokens = given[9], .inputs = given[10], .outputs = given[11],
        .channels_first = given[12], .parts = given[13],
        .kernel = choose_kernel(given[9], given[14]),
    };
    Parallel parallel = (Parallel)given[15];
    if (!job.batches || !job.tokens) Py_RETURN_NONE;

    Py_BEGIN_ALLOW_THREADS
    if (parallel && job.parts > 1) parallel(work, &job, job.parts, 0);
    else work(&job);
    Py_END_ALLOW_THREADS
    if (job.lacks_memory) return PyErr_NoMemory();
    if (job.is_damaged)
        return PyErr_Format(PyExc_ValueError, "the sparse weight's indices are damaged");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"multiply", (PyCFunction)(void (*)(void))multiply, METH_FASTCALL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* it has no shared state */
#endif
    return module;
}
