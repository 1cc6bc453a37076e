/* What both extensions need besides their arithmetic: arguments, threads and instruction sets.
 * `Launch` in native.py is the only caller, and its users make sure that addresses and sizes are
 * right. */

/* Don't use Py_RETURN_NONE and its kin. In the headers of Python 3.12 and later they take no
 * reference, so a wheel that is built there would free None in an older Python. */
#include <Python.h>
#include <float.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#elif defined __aarch64__
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define QUAD 4 /* bytes that one lane multiplies and sums at a time */
#define CACHE_LINE 64
#define MOST_ARGUMENTS 40

enum { PORTABLE, AVX2, AVX512, AVX_VNNI, AVX512_VNNI, ARM_DOT, SETS }; /* as in native.py */

/* The first arguments of every job. `parallel` is the address of GOMP_parallel. */
typedef struct { size_t instructions, threads, parallel; } Call;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t ceiling(size_t a, size_t b) { return (a + b - 1) / b; }

/* Each such function does the items from `begin` to `end` of its job. */
typedef void (*Work)(void *job, size_t begin, size_t end);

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

/* Do a job on torch's own threads. A separate pool would compete with those, since they busy-wait
 * between operations. */
static void share(Work work, void *job, size_t items, Call call) {
    typedef void (*Parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    Sharing sharing = {work, job, items, least(call.threads, items)};
    if (sharing.parts > 1) ((Parallel)call.parallel)(take_parts, &sharing, call.threads, 0);
    else work(job, 0, items);
}

/* Whether this CPU has each set, and the extension a kernel for it. each_set.h fills it in. */
static bool is_usable[SETS];

/* Fill the first `bytes` of a job from Python's integers. Return false after raising an error. */
static bool parse(void *job, size_t bytes, PyObject *const *given, Py_ssize_t count) {
    size_t values[MOST_ARGUMENTS] = {0};
    if (count > MOST_ARGUMENTS || count * sizeof(size_t) != bytes) {
        PyErr_SetString(PyExc_TypeError, "wrong number of arguments; build the kernel again");
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) values[i] = PyLong_AsSize_t(given[i]);
    if (PyErr_Occurred()) return false;
    memcpy(job, values, bytes);
    if (values[0] < SETS && is_usable[values[0]]) return true;
    PyErr_SetString(PyExc_ValueError, "this CPU lacks those instructions");
    return false;
}

static PyObject *create_module(PyModuleDef *definition) {
    PyObject *module = PyModule_Create(definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* it has no shared state */
#endif
    return module;
}
