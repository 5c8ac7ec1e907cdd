/* Rows of float32 times FP8 weights on a CPU, reading each weight once. quick.py builds this. */

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK = 128, AHEAD = 1024 }; /* the weights that share a scale; bytes to fetch ahead */

/* Written without branches, so that a compiler can vectorise it for any processor. */
static inline float value_of(uint8_t code) {
    int32_t size = code & 0x7F, normal = (size << 20) + (120 << 23), subnormal;
    float value;
    memcpy(&value, &normal, sizeof value);
    value = 2 * value - 0x1p-6f; /* with an exponent of 0, there is no leading 1 */
    memcpy(&subnormal, &value, sizeof value);
    uint32_t bits = subnormal < normal ? subnormal : normal; /* and only then is that smaller */
    bits |= (uint32_t)(code & 0x80) << 24 | (uint32_t)(size + 1) / 0x80 * 0x7FC00000; /* NaN */
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* One row of weights times x. A scale multiplies its block's sum, and not each weight. */
static float any_dot(const uint8_t *codes, const float *scales, const float *x, int64_t k) {
    float total = 0;
    for (int64_t first = 0; first < k; first += BLOCK) {
        int64_t end = first + BLOCK < k ? first + BLOCK : k;
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = first; i < end; i++) sum += value_of(codes[i]) * x[i];
        total += sum * scales[first / BLOCK];
    }
    return total;
}

#if defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#include <immintrin.h>

static float dot(const uint8_t *codes, const float *scales, const float *x, int64_t k) {
    const __m256i sign = _mm256_set1_epi8(-128), kept = _mm256_set1_epi16(~0x4000);
    __m256i largest = sign;
    __m256 total = _mm256_setzero_ps();
    for (; k >= BLOCK; k -= BLOCK) {
        __m256 sums[4] = {{0}};
        __builtin_prefetch(codes + AHEAD);
        __builtin_prefetch(codes + AHEAD + BLOCK / 2);
        for (int i = 0; i < BLOCK; i += 32, codes += 32, x += 32) {
            __m256i all = _mm256_loadu_si256((const __m256i *)codes);
            largest = _mm256_max_epu8(largest, _mm256_or_si256(all, sign));
            for (int j = 0; j < 2; j++) {
                /* The same sign, exponent and mantissa in an FP16 stand for 1/256 of the value. */
                __m256i bits = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)codes + j));
                bits = _mm256_and_si256(_mm256_slli_epi16(bits, 7), kept);
                __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(bits));
                __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1));
                sums[j] = _mm256_fmadd_ps(low, _mm256_loadu_ps(x + 16 * j), sums[j]);
                sums[j + 2] = _mm256_fmadd_ps(high, _mm256_loadu_ps(x + 16 * j + 8), sums[j + 2]);
            }
        }
        __m256 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        total = _mm256_fmadd_ps(sum, _mm256_set1_ps(*scales++), total);
    }
    if (_mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(-1)))) return NAN;
    __m128 half = _mm256_castps256_ps128(total) + _mm256_extractf128_ps(total, 1);
    float whole_blocks = 256 * ((half[0] + half[1]) + (half[2] + half[3]));
    return k ? whole_blocks + any_dot(codes, scales, x, k) : whole_blocks;
}
#else
#define dot any_dot
#endif

/* Writes x [rows, k] times its experts' weights to out [rows, parts, n].
 *
 * The rows from starts[g] up to starts[g + 1] belong to the expert used[g]. data is [E, parts, n, k],
 * and scale [E, parts, blocks of n, blocks of k]. All are contiguous.
 */
void products(const float *x, const uint8_t *data, const float *scale, const int64_t *used,
              const int64_t *starts, float *out, int64_t groups, int64_t parts, int64_t n,
              int64_t k, int64_t threads) {
    int64_t down = (n + BLOCK - 1) / BLOCK, across = (k + BLOCK - 1) / BLOCK;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < groups * parts * down; task++) {
        int64_t group = task / (parts * down), part = task / down % parts, block = task % down;
        int64_t matrix = used[group] * parts + part;
        const float *scales = scale + (matrix * down + block) * across;
        for (int64_t row = block * BLOCK; row < n && row < (block + 1) * BLOCK; row++) {
            const uint8_t *codes = data + (matrix * n + row) * k;
            for (int64_t token = starts[group]; token < starts[group + 1]; token++)
                out[(token * parts + part) * n + row] = dot(codes, scales, x + token * k, k);
        }
    }
}
