/* Products with integer weights, for x86-64 with AVX2 or better. `operators.py` is the only caller,
 * and makes sure that the addresses and sizes are right.
 *
 * `convolve` rounds a float input to bytes, multiplies those by int8 weights, and scales the sums
 * back to floats. A linear layer is a convolution in which each token is an image of one pixel.
 * `multiply` is for layers whose inputs stay floats.
 */

#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define QUAD 4                /* bytes that one lane multiplies and sums at a time */
#define BLOCK_BYTES (1 << 18) /* of the input, to stay in the cache while all weights pass */
#define DOT_ROWS 4            /* rows of the weight that share the loads of a float input */
#define SLACK 64              /* a run's last quad may reach beyond the input, to zero weights */

/* The fields up to `scratch` are the arguments, in order. Images have their channels last. */
typedef struct {
    size_t instructions, threads, parallel;
    const void *x; /* floats, or bytes that the layer before has rounded */
    void *y;       /* floats, or bytes if `output_range` is given */
    const int8_t *panels;
    const int32_t *weight_sums;
    const float *weight_scales, *bias, *factors;
    const float *input_range, *output_range; /* each a step and a zero point */
    size_t is_rounded, images, height, width, channels, outputs;
    size_t kernel[2], stride[2], dilation[2], before[2], padded[2], result[2];
    uint8_t *scratch; /* the padded images as bytes */
    float *ranges;    /* the step and the zero point of each image */
    size_t runs, run_bytes, *run_offsets; /* a patch is read as several runs of adjacent bytes */
    atomic_bool is_not_finite;
} Convolution;

typedef struct {
    size_t instructions, threads, parallel;
    const float *x;
    float *y;
    const uint8_t *codes;
    const float *scales, *bias;
    size_t bits, tokens, inputs, outputs, group_size;
} Expansion;

/* Each function does the items from `begin` to `end` of its job. */
typedef void (*Work)(void *job, size_t begin, size_t end);
typedef struct {
    size_t lanes, panel;
    Work round_lines, multiply_blocks, expand_rows, multiply_rows;
} Kernel;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t ceiling(size_t a, size_t b) { return (a + b - 1) / b; }

static size_t positions(const Convolution *job) {
    return job->images * job->result[0] * job->result[1];
}

/* Return the number of positions in a block: a multiple of every tile's height. */
static size_t block_rows(const Convolution *job) {
    return 30 * ceiling(least(BLOCK_BYTES / (job->channels * job->kernel[0]) + 1, 480), 30);
}

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define NAME(f) f##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#include "vectors.h"

#define NAME(f) f##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,fma")))
#define LANES 16
#include "vectors.h"

#define NAME(f) f##_avx512_vnni
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni,fma")))
#define LANES 16
#define VNNI _mm512_dpbusd_epi32
#include "vectors.h"

#if __GNUC__ >= 11 || __clang_major__ >= 13
#define HAS_AVX_VNNI
#define NAME(f) f##_avx_vnni
#define TARGET __attribute__((target("avx2,avxvnni,fma")))
#define LANES 8
#define VNNI _mm256_dpbusd_avx_epi32
#include "vectors.h"
#endif
#endif

/* In the order of `INSTRUCTION_SETS` in operators.py. Those that this CPU lacks stay NULL. */
static const Kernel *kernels[4];

static void find_kernels(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    kernels[0] = &kernel_avx2;
#ifdef HAS_AVX_VNNI
    unsigned a, b, c, d;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) kernels[2] = &kernel_avx_vnni;
#endif
    if (!__builtin_cpu_supports("avx512bw")) return;
    kernels[1] = &kernel_avx512;
    if (__builtin_cpu_supports("avx512vnni")) kernels[3] = &kernel_avx512_vnni;
#endif
}

typedef struct {
    Work work;
    void *job;
    size_t items, parts;
    atomic_size_t next;
} Sharing;

static void take_parts(void *argument) {
    Sharing *s = argument;
    for (size_t part; (part = s->next++) < s->parts;)
        s->work(s->job, s->items * part / s->parts, s->items * (part + 1) / s->parts);
}

/* Do a job on torch's own threads. `parallel` is the address of GOMP_parallel. */
static void share(Work work, void *job, size_t items, size_t threads, size_t parallel) {
    typedef void (*Parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    Sharing sharing = {work, job, items, least(threads, items)};
    if (sharing.parts > 1) ((Parallel)parallel)(take_parts, &sharing, threads, 0);
    else work(job, 0, items);
}

/* Fill the first `bytes` of a job from Python's integers, and return the kernel that it names. */
static const Kernel *parse(void *job, size_t bytes, PyObject *const *given, Py_ssize_t count) {
    size_t values[sizeof(Convolution) / sizeof(size_t)] = {0};
    if (count * sizeof(size_t) != bytes) {
        PyErr_SetString(PyExc_TypeError, "wrong number of arguments; build the kernel again");
        return NULL;
    }
    for (Py_ssize_t i = 0; i < count; i++) values[i] = PyLong_AsSize_t(given[i]);
    if (PyErr_Occurred()) return NULL;
    memcpy(job, values, bytes);
    if (values[0] < 4 && kernels[values[0]]) return kernels[values[0]];
    PyErr_SetString(PyExc_ValueError, "this CPU lacks those instructions");
    return NULL;
}

/* Return False, with `y` unwritten, if the input has NaN or infinity, which no byte can stand for. */
static PyObject *convolve(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    Convolution job = {0};
    const Kernel *kernel = parse(&job, offsetof(Convolution, scratch), given, count);
    if (!kernel) return NULL;
    size_t line = job.padded[1] * job.channels, joined = job.dilation[1] == 1 ? job.kernel[1] : 1;
    size_t across = job.kernel[1] / joined;
    job.runs = job.kernel[0] * across;
    job.run_bytes = QUAD * ceiling(joined * job.channels, QUAD);

    size_t head = job.runs * sizeof(size_t) + job.images * 2 * sizeof(float);
    if (!(job.run_offsets = malloc(head + job.images * job.padded[0] * line + SLACK)))
        return PyErr_NoMemory();
    job.ranges = (float *)(job.run_offsets + job.runs);
    job.scratch = (uint8_t *)job.run_offsets + head;
    for (size_t run = 0; run < job.runs; run++)
        job.run_offsets[run] =
            run / across * job.dilation[0] * line + run % across * job.dilation[1] * job.channels;

    /* An image that finds its own range is rounded by one thread. */
    size_t lines = job.images * (job.input_range ? job.padded[0] : 1);
    size_t blocks = ceiling(positions(&job), block_rows(&job)) * ceiling(job.outputs, kernel->panel);
    Py_BEGIN_ALLOW_THREADS
    share(kernel->round_lines, &job, lines, job.threads, job.parallel);
    if (!job.is_not_finite) share(kernel->multiply_blocks, &job, blocks, job.threads, job.parallel);
    Py_END_ALLOW_THREADS
    free(job.run_offsets);
    return PyBool_FromLong(!job.is_not_finite);
}

/* Write `x W^T + bias` to `y`. Without `x`, write `W` itself as floats. */
static PyObject *multiply(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    Expansion job;
    const Kernel *kernel = parse(&job, sizeof job, given, count);
    if (!kernel) return NULL;
    Work work = job.x ? kernel->multiply_rows : kernel->expand_rows;
    Py_BEGIN_ALLOW_THREADS
    share(work, &job, job.outputs, job.threads, job.parallel);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* Return the lanes of a vector and the outputs of a panel, or None if the CPU lacks the set. */
static PyObject *geometry(PyObject *module, PyObject *index) {
    size_t i = PyLong_AsSize_t(index);
    if (PyErr_Occurred()) return NULL;
    if (i >= 4 || !kernels[i]) Py_RETURN_NONE;
    return Py_BuildValue("nn", (Py_ssize_t)kernels[i]->lanes, (Py_ssize_t)kernels[i]->panel);
}

static PyMethodDef methods[] = {
    {"convolve", (PyCFunction)(void (*)(void))convolve, METH_FASTCALL},
    {"multiply", (PyCFunction)(void (*)(void))multiply, METH_FASTCALL},
    {"geometry", geometry, METH_O},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    find_kernels();
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* it has no shared state */
#endif
    return module;
}
