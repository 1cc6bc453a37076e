/* Products with integer weights, for x86-64 with AVX2 or better, and for Arm's dot products.
 *
 * `convolve` rounds a float input to bytes, multiplies those by int8 weights, and scales the sums
 * back to floats. A linear layer is a convolution in which each token is an image of one pixel.
 * `multiply` is for layers whose inputs stay floats.
 */

#include "../common.h"

#define BLOCK_BYTES (1 << 18) /* of the input, to stay in the cache while all weights pass */
#define STRIP_ROWS 30         /* a multiple of every tile's height */
#define DOT_ROWS 4            /* rows of the weight that share the loads of a float input */
#define SLACK 64              /* a run's last quad may reach beyond the input, to zero weights */

enum { RELU, RELU6, HARDSWISH, SILU, NONE }; /* `FUSED` of quantized/operations.py, and floats */

/* The fields up to `scratch` are the arguments, in order. Images have their channels last. */
typedef struct {
    Call call;
    const void *x; /* floats, or bytes that the layer before has rounded */
    void *y;       /* floats, or with `output_range` the bytes of their `function` */
    const int8_t *panels;
    const int32_t *weight_sums;
    const float *weight_scales, *bias, *factors;
    const float *input_range, *output_range; /* each a step and a zero point */
    size_t function, is_rounded, images, height, width, channels, outputs, groups;
    size_t kernel[2], stride[2], dilation[2], before[2], padded[2], result[2];
    uint8_t *scratch; /* the padded images as bytes */
    const uint8_t *bytes; /* that, or `x` itself if it is just the same */
    float *ranges;    /* the step and the zero point of each image */
    size_t runs, run_bytes, *run_offsets; /* a patch is read as several runs of adjacent bytes */
    atomic_bool is_not_finite;
} Convolution;

typedef struct {
    Call call;
    const float *x;
    float *y;
    const uint8_t *codes;
    const float *scales, *bias;
    size_t bits, tokens, inputs, outputs, group_size;
} Expansion;

typedef struct {
    size_t lanes, panel;
    Work round_lines, multiply_blocks, depthwise_strips, expand_rows, multiply_rows;
} Kernel;

static size_t positions(const Convolution *job) {
    return job->images * job->result[0] * job->result[1];
}

/* Return the number of positions in a block: a whole number of strips. */
static size_t block_rows(const Convolution *job) {
    size_t rows = least(BLOCK_BYTES / (job->channels * job->kernel[0]) + 1, 480);
    return STRIP_ROWS * ceiling(rows, STRIP_ROWS);
}

/* Find where the patches of some consecutive positions start, and the range of each. */
static void find_patches(const Convolution *job, size_t position, size_t count,
                         const uint8_t **patches, const float **ranges) {
    const size_t width = job->result[1], step = job->stride[1] * job->channels;
    size_t column = position % width, row = position / width % job->result[0];
    for (size_t image = position / width / job->result[0], r = 0; r < count; column = 0) {
        const size_t line = image * job->padded[0] + row * job->stride[0];
        const uint8_t *x = job->bytes + line * job->padded[1] * job->channels + column * step;
        const float *range = job->input_range ? job->input_range : job->ranges + 2 * image;
        for (size_t stop = least(count, r + width - column); r < stop; r++, x += step)
            patches[r] = x, ranges[r] = range;
        if (++row == job->result[0]) row = 0, image++;
    }
}

#define HAS_ARM_DOT
#define PER_SET "integer/per_set.h"
#include "../each_set.h"

/* Return False, with `y` unwritten, if the input has NaN or infinity, which no byte can stand for. */
static PyObject *convolve(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    Convolution job = {0};
    if (!parse(&job, offsetof(Convolution, scratch), given, count)) return NULL;
    const Kernel *kernel = kernels[job.call.instructions];
    bool is_depthwise = job.groups > 1 && job.groups == job.channels && job.groups == job.outputs;
    size_t joined = job.dilation[1] == 1 && job.groups == 1 ? job.kernel[1] : 1;
    size_t line = job.padded[1] * job.channels, across = job.kernel[1] / joined;
    job.runs = job.kernel[0] * across;
    job.run_bytes = QUAD * ceiling(joined * job.channels / job.groups, QUAD);

    bool is_ready = job.is_rounded && job.groups == 1 && job.channels % QUAD == 0 &&
                    job.padded[0] == job.height && job.padded[1] == job.width;
    size_t head = job.runs * sizeof(size_t) + job.images * 2 * sizeof(float);
    if (!(job.run_offsets = malloc(head + !is_ready * job.images * job.padded[0] * line + SLACK)))
        return PyErr_NoMemory();
    job.ranges = (float *)(job.run_offsets + job.runs);
    job.scratch = (uint8_t *)job.run_offsets + head;
    job.bytes = is_ready ? job.x : job.scratch;
    for (size_t run = 0; run < job.runs; run++)
        job.run_offsets[run] =
            run / across * job.dilation[0] * line + run % across * job.dilation[1] * job.channels;

    /* An image that finds its own range is rounded by one thread. */
    size_t lines = job.images * (job.input_range ? job.padded[0] : 1);
    size_t panels = job.groups * ceiling(job.outputs / job.groups, kernel->panel);
    size_t items = ceiling(positions(&job), is_depthwise ? STRIP_ROWS : block_rows(&job));
    items *= is_depthwise ? 1 : panels;
    Work multiply = is_depthwise ? kernel->depthwise_strips : kernel->multiply_blocks;
    Py_BEGIN_ALLOW_THREADS
    if (!is_ready) share(kernel->round_lines, &job, lines, job.call);
    if (!job.is_not_finite) share(multiply, &job, items, job.call);
    Py_END_ALLOW_THREADS
    free(job.run_offsets);
    return PyBool_FromLong(!job.is_not_finite);
}

/* Write `x W^T + bias` to `y`. Without `x`, write `W` itself as floats. */
static PyObject *multiply(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    Expansion job;
    if (!parse(&job, sizeof job, given, count)) return NULL;
    const Kernel *kernel = kernels[job.call.instructions];
    Work work = job.x ? kernel->multiply_rows : kernel->expand_rows;
    Py_BEGIN_ALLOW_THREADS
    share(work, &job, job.outputs, job.call);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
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
    return create_module(&definition);
}
