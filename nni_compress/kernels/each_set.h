/* Compiles an extension's kernel once for each instruction set.
 *
 * The extension defines the type `Kernel`, with the fields `lanes` and `panel`, and names a header
 * in PER_SET that defines `NAME(kernel)`. That header is included by vectors.h, with:
 *
 *   NAME(f)  f with the set's suffix      LANES  floats in a vector
 *   TARGET   the function attribute       VNNI   the instruction, if the set has it
 *                                         SDOT   defined if it has Arm's instead
 */

#ifdef HAS_PORTABLE
#define NAME(f) f##_portable /* SSE2 on x86-64, NEON on Arm */
#define TARGET
#define LANES 4
#include "vectors.h"
#endif

#ifdef __x86_64__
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

#if defined __aarch64__ && defined HAS_ARM_DOT
#define NAME(f) f##_arm_dot
#ifdef __ARM_FEATURE_DOTPROD
#define TARGET
#elif defined __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define LANES 4
#define SDOT
#include "vectors.h"
#endif

static const Kernel *kernels[SETS];

static void find_kernels(void) {
#ifdef HAS_PORTABLE
    kernels[PORTABLE] = &kernel_portable;
#endif
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        kernels[AVX2] = &kernel_avx2;
#ifdef HAS_AVX_VNNI
        unsigned a, b, c, d;
        if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4)
            kernels[AVX_VNNI] = &kernel_avx_vnni;
#endif
        if (__builtin_cpu_supports("avx512bw")) {
            kernels[AVX512] = &kernel_avx512;
            if (__builtin_cpu_supports("avx512vnni")) kernels[AVX512_VNNI] = &kernel_avx512_vnni;
        }
    }
#elif defined __aarch64__ && defined HAS_ARM_DOT
#ifdef __ARM_FEATURE_DOTPROD
    kernels[ARM_DOT] = &kernel_arm_dot;
#elif defined __linux__
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) kernels[ARM_DOT] = &kernel_arm_dot;
#endif
#endif
    for (int set = 0; set < SETS; set++) is_usable[set] = kernels[set] != NULL;
}

/* Return the lanes of a vector and the width of a panel, or None if the set isn't usable. */
static PyObject *geometry(PyObject *module, PyObject *index) {
    size_t i = PyLong_AsSize_t(index);
    if (PyErr_Occurred()) return NULL;
    if (i >= SETS || !kernels[i]) return Py_NewRef(Py_None);
    return Py_BuildValue("nn", (Py_ssize_t)kernels[i]->lanes, (Py_ssize_t)kernels[i]->panel);
}
