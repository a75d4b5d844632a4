/* One block of the sensor network: standardisation, convolution, BatchNorm, max-pooling by 2 and ReLU.
 *
 * Each window is worked on while it is in the cache. Arrays are (window, time, channel), so a patch of the
 * input is one stretch of memory, and the convolution and both its gradients are the same matrix product.
 * CHANNELS and OUTPUTS come from the command line; OUTPUTS is a multiple of 16.
 */
#if defined(__AVX512F__) && !defined(__clang__)
#pragma GCC target("prefer-vector-width=512")
#endif

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, ACCUMULATORS = 20 };
#elif defined(__AVX__)
enum { LANES = 8, ACCUMULATORS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, ACCUMULATORS = 20 };
#else
enum { LANES = 4, ACCUMULATORS = 8 };
#endif

enum { AHEAD_STEP = 16 }; /* bytes: a product then fetches about one window */

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define EACH_OUTPUT _Pragma("omp simd") for (int o = 0; o < OUTPUTS; o++)

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct {
    long windows, length, kernel, training;
    const float *x;
    const float *x_mean, *x_std; /* null if x is not to be standardised */
    const float *weight;         /* (output, channel, tap), as torch holds it */
    const float *gamma, *beta;
    float *z;                    /* the convolution's output; null in eval mode if no derivative will need it */
    float *moments;              /* the mean and variance that normalise z */
} Block;

/* An affine BatchNorm, as local arrays that no store can alias. */
typedef struct {
    float mean[OUTPUTS], inverse[OUTPUTS], gain[OUTPUTS], beta[OUTPUTS];
} Norm;

INLINE void multiply_tile(float *out, const float *a, long row_step, long inner_step, const float *b,
                          long inner, int rows, int width, uintptr_t ahead) {
    vector sums[ACCUMULATORS];
    int across = width / LANES;
    UNROLLED for (int i = 0; i < rows * across; i++) sums[i] = (vector){0};
    for (long j = 0; j < inner; j++, a += inner_step, b += width) {
        __builtin_prefetch((void *)(ahead + AHEAD_STEP * j), 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int v = 0; v < across; v++)
                sums[r * across + v] += a[r * row_step] * ((const vector *)b)[v];
        }
    }
    UNROLLED for (int i = 0; i < rows * across; i++) ((vector *)out)[i] = sums[i];
}

/* out[r][:] = the sum over j of a[r * row_step + j * inner_step] * b[j][:]
 * Meanwhile the memory from `ahead` on, which need not exist, is fetched into the cache. */
INLINE void multiply(float *out, const float *a, long row_step, long inner_step, const float *b, long inner,
                     long rows, int width, uintptr_t ahead) {
    int tile = ACCUMULATORS / (width / LANES);
    if (rows < tile) {
        for (long r = 0; r < rows; r++)
            multiply_tile(out + r * width, a + r * row_step, row_step, inner_step, b, inner, 1, width, ahead);
        return;
    }
    for (long next = 0; next < rows; next += tile, ahead += AHEAD_STEP * inner) {
        long r = next + tile > rows ? rows - tile : next; /* the last tile overlaps the one before */
        multiply_tile(out + r * width, a + r * row_step, row_step, inner_step, b, inner, tile, width, ahead);
    }
}

static long steps_of(const Block *block) { return block->length - block->kernel + 1; }

static uintptr_t after(const Block *block, long n) {
    return (uintptr_t)(block->x + (n + 1) * block->length * CHANNELS);
}

static void convolve(const Block *block, long n, const float *window, const float *taps, float *z) {
    multiply(z, window, CHANNELS, 1, taps, block->kernel * CHANNELS, steps_of(block), OUTPUTS, after(block, n));
}

/* From torch's order to (tap, channel, output). */
static void order_taps(const Block *block, const float *weight, float *taps) {
    for (int o = 0; o < OUTPUTS; o++)
        for (int c = 0; c < CHANNELS; c++)
            for (long k = 0; k < block->kernel; k++) taps[(k * CHANNELS + c) * OUTPUTS + o] = *weight++;
}

static const float *standardised(const Block *block, long window, float *restrict room) {
    const float *x = block->x + window * block->length * CHANNELS;
    if (!block->x_mean) return x;
    float mean[CHANNELS], inverse[CHANNELS];
    for (int c = 0; c < CHANNELS; c++) mean[c] = block->x_mean[c], inverse[c] = 1 / block->x_std[c];
    for (long t = 0; t < block->length; t++)
        for (int c = 0; c < CHANNELS; c++) room[t * CHANNELS + c] = (x[t * CHANNELS + c] - mean[c]) * inverse[c];
    return room;
}

static Norm norm_of(const Block *block, float epsilon) {
    Norm norm;
    for (int o = 0; o < OUTPUTS; o++) {
        norm.mean[o] = block->moments[o];
        norm.inverse[o] = 1 / sqrtf(block->moments[OUTPUTS + o] + epsilon);
        norm.gain[o] = block->gamma[o] * norm.inverse[o];
        norm.beta[o] = block->beta[o];
    }
    return norm;
}

INLINE float normalised(const Norm *norm, const float *z, int o) {
    return (z[o] - norm->mean[o]) * norm->gain[o] + norm->beta[o];
}

/* Sums are float within a window and double across windows. */
static void measure_moments(const Block *block) {
    long steps = steps_of(block);
    float centre[OUTPUTS] = {0};
    for (int order = 0; order < 2; order++) {
        double total[OUTPUTS] = {0};
        for (long n = 0; n < block->windows; n++) {
            const float *z = block->z + n * steps * OUTPUTS;
            float sum[OUTPUTS] = {0};
            for (long t = 0; t < steps; t++, z += OUTPUTS)
                EACH_OUTPUT sum[o] += order ? (z[o] - centre[o]) * (z[o] - centre[o]) : z[o];
            EACH_OUTPUT total[o] += sum[o];
        }
        EACH_OUTPUT centre[o] = block->moments[order * OUTPUTS + o] = total[o] / (block->windows * steps);
    }
}

/* A NaN gets through, as in torch. */
static void pool(const Norm *norm, const float *z, long pairs, float *restrict y) {
    for (long t = 0; t < pairs; t++, z += 2 * OUTPUTS, y += OUTPUTS) EACH_OUTPUT {
        float first = normalised(norm, z, o), second = normalised(norm, z + OUTPUTS, o);
        float larger = (first >= second) | (first != first) ? first : second;
        y[o] = larger < 0 ? 0 : larger;
    }
}

/* Each gradient goes back to the step that won its pair. */
static void unpool(const Norm *norm, const float *z, long steps, const float *dy, float *restrict out) {
    for (long t = 0; t < steps / 2; t++, z += 2 * OUTPUTS, dy += OUTPUTS, out += 2 * OUTPUTS) EACH_OUTPUT {
        float first = normalised(norm, z, o), second = normalised(norm, z + OUTPUTS, o), gradient = dy[o];
        out[o] = (first >= second) & (first > 0) ? gradient : 0;
        out[OUTPUTS + o] = (second > first) & (second > 0) ? gradient : 0;
    }
    if (steps % 2) EACH_OUTPUT out[o] = 0;
}

/* The three entry points return 1 when out of memory. */

static float *zeros(long count) {
    size_t bytes = (count / 16 + 1) * 64;
    float *room = aligned_alloc(64, bytes);
    return room ? memset(room, 0, bytes) : NULL;
}

int forward(const Block *block, float epsilon, float *y) {
    long steps = steps_of(block), pairs = steps / 2, weights = block->kernel * CHANNELS * OUTPUTS;
    float *taps = zeros(weights + steps * OUTPUTS + block->length * CHANNELS);
    if (!taps) return 1;
    float *passing = taps + weights, *room = passing + steps * OUTPUTS;
    order_taps(block, block->weight, taps);
    if (block->training) {
        for (long n = 0; n < block->windows; n++)
            convolve(block, n, standardised(block, n, room), taps, block->z + n * steps * OUTPUTS);
        measure_moments(block);
    }
    Norm norm = norm_of(block, epsilon);
    for (long n = 0; n < block->windows; n++) {
        float *z = block->z ? block->z + n * steps * OUTPUTS : passing;
        if (!block->training) convolve(block, n, standardised(block, n, room), taps, z);
        pool(&norm, z, pairs, y + n * pairs * OUTPUTS);
    }
    free(taps);
    return 0;
}

/* dx may be null, and must be unless CHANNELS is 16 and x is not standardised. */
int backward(const Block *block, float epsilon, const float *dy, float *dx, float *dweight, float *dgamma,
             float *dbeta) {
    long kernel = block->kernel, steps = steps_of(block), weights = kernel * CHANNELS * OUTPUTS;
    long padded_size = (block->length + kernel - 1) * OUTPUTS, per_window = steps / 2 * OUTPUTS;
    float *total = zeros(3 * weights + padded_size + block->length * CHANNELS);
    if (!total) return 1;
    float *part = total + weights, *flipped = part + weights, *padded = flipped + weights;
    float *dz = padded + (kernel - 1) * OUTPUTS, *room = padded + padded_size;
    Norm norm = norm_of(block, epsilon);

    double sums[2][OUTPUTS] = {{0}};
    for (long n = 0; n < block->windows; n++) {
        const float *z = block->z + n * steps * OUTPUTS;
        float plain[OUTPUTS] = {0}, weighted[OUTPUTS] = {0};
        unpool(&norm, z, steps, dy + n * per_window, dz);
        for (long i = 0; i < steps * OUTPUTS; i += OUTPUTS) EACH_OUTPUT {
            plain[o] += dz[i + o];
            weighted[o] += dz[i + o] * (z[i + o] - norm.mean[o]);
        }
        EACH_OUTPUT sums[0][o] += plain[o], sums[1][o] += weighted[o];
    }
    /* In training the batch's own moments depend on z too. */
    float share = block->training ? 1.0 / (block->windows * steps) : 0, offset[OUTPUTS], slope[OUTPUTS];
    EACH_OUTPUT {
        dbeta[o] = sums[0][o], dgamma[o] = sums[1][o] * norm.inverse[o];
        offset[o] = share * dbeta[o], slope[o] = share * dgamma[o] * norm.inverse[o];
    }

    for (long i = 0; dx && i < weights; i++) {
        long k = i % kernel, c = i / kernel % CHANNELS, o = i / kernel / CHANNELS;
        flipped[((kernel - 1 - k) * OUTPUTS + o) * CHANNELS + c] = block->weight[i];
    }
    for (long n = 0; n < block->windows; n++) {
        const float *z = block->z + n * steps * OUTPUTS;
        unpool(&norm, z, steps, dy + n * per_window, dz);
        for (long i = 0; i < steps * OUTPUTS; i += OUTPUTS)
            EACH_OUTPUT dz[i + o] = norm.gain[o] * (dz[i + o] - offset[o] - slope[o] * (z[i + o] - norm.mean[o]));
        multiply(part, standardised(block, n, room), 1, CHANNELS, dz, steps, kernel * CHANNELS, OUTPUTS,
                 after(block, n));
        for (long i = 0; i < weights; i++) total[i] += part[i];
#if CHANNELS == 16
        if (dx) multiply(dx + n * block->length * CHANNELS, padded, OUTPUTS, 1, flipped, kernel * OUTPUTS,
                         block->length, CHANNELS, (uintptr_t)(z + steps * OUTPUTS));
#endif
    }
    for (int o = 0; o < OUTPUTS; o++)
        for (int c = 0; c < CHANNELS; c++)
            for (long k = 0; k < kernel; k++) *dweight++ = total[(k * CHANNELS + c) * OUTPUTS + o];
    free(total);
    return 0;
}

/* The output's change along the given changes, in eval mode. dx, of the standardised x, may be null. */
int tangent(const Block *block, float epsilon, const float *dx, const float *dweight, const float *dgamma,
            const float *dbeta, float *dy) {
    long steps = steps_of(block), weights = block->kernel * CHANNELS * OUTPUTS;
    float *taps = zeros(2 * weights + 2 * steps * OUTPUTS + block->length * CHANNELS);
    if (!taps) return 1;
    float *dtaps = taps + weights, *dz = dtaps + weights, *more = dz + steps * OUTPUTS;
    float *room = more + steps * OUTPUTS;
    order_taps(block, block->weight, taps);
    order_taps(block, dweight, dtaps);
    Norm norm = norm_of(block, epsilon);
    for (long n = 0; n < block->windows; n++) {
        const float *z = block->z + n * steps * OUTPUTS;
        convolve(block, n, standardised(block, n, room), dtaps, dz);
        if (dx) convolve(block, n, dx + n * block->length * CHANNELS, taps, more);
        for (long i = 0; i < steps * OUTPUTS; i += OUTPUTS) EACH_OUTPUT {
            float unit = (z[i + o] - norm.mean[o]) * norm.inverse[o];
            dz[i + o] = norm.gain[o] * (dz[i + o] + more[i + o]) + unit * dgamma[o] + dbeta[o];
        }
        for (long i = 0; i < steps / 2 * 2 * OUTPUTS; i += 2 * OUTPUTS, dy += OUTPUTS) EACH_OUTPUT {
            float first = normalised(&norm, z + i, o), second = normalised(&norm, z + i + OUTPUTS, o);
            float of_first = dz[i + o], of_second = dz[i + OUTPUTS + o];
            dy[o] = (first > 0) | (second > 0) ? (first >= second ? of_first : of_second) : 0;
        }
    }
    free(taps);
    return 0;
}
