/* AVX-512: 32 registers of 16 floats. */
#include <immintrin.h>

enum { LANES = 16, FEW_TOKENS = 18, DOT_TOKENS = 6, PANEL_VECTORS = 4, PANEL_OUTPUTS = 6 };

typedef __m512 vec;
#define v_zero _mm512_setzero_ps
#define v_splat _mm512_set1_ps
#define v_add _mm512_add_ps
#define v_sum _mm512_reduce_add_ps
#define v_load(p) _mm512_loadu_ps((const float *)(p))
#define v_store(p, v) _mm512_storeu_ps((float *)(p), v)
#define ZIP(a, b, from) _mm512_permutex2var_ps(a, _mm512_add_epi32(_mm512_set1_epi32(from), \
    _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)), b)
#define v_zip_low(a, b) ZIP(a, b, 0)
#define v_zip_high(a, b) ZIP(a, b, 8)
#define HALVES(p) _mm256_loadu_si256((const __m256i *)(p))
#define v_load_bf16(p) _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(HALVES(p)), 16))
#define v_load_f16(p) _mm512_cvtph_ps(HALVES(p))
#define v_store_f16(p, v) _mm256_storeu_si256((__m256i *)(p), _mm512_cvtps_ph(v, 0))
