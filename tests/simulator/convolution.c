/* For each image and group, a product of the filters with the input patches under a run of output pixels. */
#include "convolution.h"

#include <stdlib.h>
#include <string.h>

#include "memory.h"

/* Output pixels at a time: few enough for their patches to stay in the cache. */
enum { RUN = 48 };

typedef struct {
    const convolution *problem;
    void *tensors[NUM_TENSORS];
    int64_t channels, filters; /* in one group */
    int64_t taps, input_pixels, output_pixels;
    double *weights;  /* [filter][tap][channel] */
    double *image;    /* [input pixel][channel] */
    double *patches;  /* [pixel of the run][tap][channel] */
    double *products; /* [pixel of the run][filter] */
} workbench;

static int64_t count_pixels(const tensor_layout *layout) {
    int64_t count = 1;
    for (int64_t d = 2; d < layout->rank; d++)
        count *= layout->sizes[d];
    return count;
}

/* Pixels, and a filter's taps, are numbered in row-major order. */
static void locate(const tensor_layout *layout, int64_t pixel, int64_t *place) {
    for (int64_t d = layout->rank - 1; d >= 2; pixel /= layout->sizes[d--])
        place[d - 2] = pixel % layout->sizes[d];
}

static int64_t position(const tensor_layout *layout, int64_t outer, int64_t channel, int64_t pixel) {
    int64_t place[MAX_SPATIAL] = {0}, at = outer * layout->strides[0] + channel * layout->strides[1];
    locate(layout, pixel, place);
    for (int64_t d = 2; d < layout->rank; d++)
        at += place[d - 2] * layout->strides[d];
    return at;
}

/* Packs a group's channels for each pixel of one image, or for each tap of one filter. */
static void widen(const workbench *bench, tensor_operand operand, int64_t outer, int64_t first_channel,
                  double *out) {
    const tensor_layout *layout = &bench->problem->layouts[operand];
    const int64_t pixels = count_pixels(layout);
    const bool flipped = operand == TENSOR_W && bench->problem->window.flipped;
    const bool swapped = operand == TENSOR_W && bench->problem->transposed;
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        const int64_t start = position(layout, swapped ? first_channel : outer,
                                       swapped ? outer : first_channel, flipped ? pixels - 1 - pixel : pixel);
        for (int64_t c = 0; c < bench->channels; c++)
            *out++ =
                load_number(layout->format, bench->tensors[operand], start + c * layout->strides[!swapped]);
    }
}

static void gather_patch(const workbench *bench, int64_t output_pixel, double *patch) {
    const tensor_layout *x = &bench->problem->layouts[TENSOR_X], *w = &bench->problem->layouts[TENSOR_W];
    const filter_window *window = &bench->problem->window;
    int64_t output[MAX_SPATIAL] = {0}, tap[MAX_SPATIAL] = {0};
    locate(&bench->problem->layouts[TENSOR_Y], output_pixel, output);
    for (int64_t t = 0; t < bench->taps; t++, patch += bench->channels) {
        int64_t pixel = 0;
        bool inside = true;
        for (int64_t d = 0; d < window->num_spatial; d++) {
            const int64_t shift = tap[d] * window->dilations[d] - window->padding_before[d];
            int64_t at = output[d] * window->strides[d] + shift;
            if (bench->problem->transposed)
                at = (output[d] - shift) % window->strides[d] ? -1 : (output[d] - shift) / window->strides[d];
            inside &= at >= 0 && at < x->sizes[d + 2];
            pixel = pixel * x->sizes[d + 2] + at;
        }
        if (inside)
            memcpy(patch, bench->image + pixel * bench->channels, bench->channels * sizeof *patch);
        else
            memset(patch, 0, bench->channels * sizeof *patch);
        for (int64_t d = window->num_spatial - 1; d >= 0 && ++tap[d] == w->sizes[d + 2]; d--)
            tap[d] = 0;
    }
}

static void store_pixel(const workbench *bench, int64_t image, int64_t group, int64_t pixel,
                        const double *products) {
    const convolution *problem = bench->problem;
    const tensor_layout *y = &problem->layouts[TENSOR_Y];
    int64_t at = position(y, image, group * bench->filters, pixel);
    for (int64_t f = 0; f < bench->filters; f++, at += y->strides[1]) {
        double value = problem->alpha * products[f];
        if (problem->beta != 0)
            value += problem->beta * load_number(y->format, bench->tensors[TENSOR_Y], at);
        store_number(y->format, bench->tensors[TENSOR_Y], at, value);
    }
}

static void convolve_group(const workbench *bench, int64_t group) {
    const int64_t depth = bench->taps * bench->channels;
    const int64_t first_filter = bench->problem->transposed ? 0 : group * bench->filters;
    const int64_t first_channel = bench->problem->transposed ? group * bench->channels : 0;
    for (int64_t f = 0; f < bench->filters; f++)
        widen(bench, TENSOR_W, first_filter + f, first_channel, bench->weights + f * depth);
    for (int64_t image = 0; image < bench->problem->layouts[TENSOR_X].sizes[0]; image++) {
        widen(bench, TENSOR_X, image, group * bench->channels, bench->image);
        for (int64_t first = 0; first < bench->output_pixels; first += RUN) {
            const int64_t count = bench->output_pixels - first < RUN ? bench->output_pixels - first : RUN;
            for (int64_t p = 0; p < count; p++)
                gather_patch(bench, first + p, bench->patches + p * depth);
            multiply_rows(count, bench->filters, depth, bench->patches, bench->weights, bench->products);
            for (int64_t p = 0; p < count; p++)
                store_pixel(bench, image, group, first + p, bench->products + p * bench->filters);
        }
    }
}

static size_t span_bytes(const tensor_layout *layout) {
    int64_t last = 0;
    for (int64_t d = 0; d < layout->rank; d++)
        last += (layout->sizes[d] - 1) * layout->strides[d];
    return (last + 1) * format_size(layout->format);
}

CUresult run_convolution(CUcontext context, const void *payload) {
    static const char *const names[] = {"a convolution's X", "a convolution's W", "a convolution's Y"};
    const convolution_job *job = payload;
    const tensor_layout *layouts = job->problem.layouts;
    const int64_t groups =
        layouts[job->problem.transposed ? TENSOR_Y : TENSOR_X].sizes[1] / layouts[TENSOR_W].sizes[1];
    workbench bench = {.problem = &job->problem,
                       .channels = layouts[TENSOR_X].sizes[1] / groups,
                       .filters = layouts[TENSOR_Y].sizes[1] / groups,
                       .taps = count_pixels(&layouts[TENSOR_W]),
                       .input_pixels = count_pixels(&layouts[TENSOR_X]),
                       .output_pixels = count_pixels(&layouts[TENSOR_Y])};
    if (!scribble(context, job->workspace, job->workspace_bytes))
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    for (int i = 0; i < NUM_TENSORS; i++) {
        bench.tensors[i] = device_bytes(context, job->tensors[i], span_bytes(&layouts[i]), names[i]);
        if (!bench.tensors[i])
            return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    bench.weights = allocate(bench.filters * bench.taps * bench.channels * sizeof(double));
    bench.image = allocate(bench.input_pixels * bench.channels * sizeof(double));
    bench.patches = allocate(RUN * bench.taps * bench.channels * sizeof(double));
    bench.products = allocate(RUN * bench.filters * sizeof(double));
    for (int64_t group = 0; group < groups; group++)
        convolve_group(&bench, group);
    free(bench.weights);
    free(bench.image);
    free(bench.patches);
    free(bench.products);
    return CUDA_SUCCESS;
}
