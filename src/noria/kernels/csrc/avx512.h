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
#define HALVES(p) _mm256_loadu_si256((const __m256i *)(p))
#define v_load_bf16(p) _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(HALVES(p)), 16))
#define v_load_f16(p) _mm512_cvtph_ps(HALVES(p))
#define v_store_f16(p, v) _mm256_storeu_si256((__m256i *)(p), _mm512_cvtps_ph(v, 0))
