/* NEON: 32 registers of 4 floats. */
#include "job.h"
#if NORIA_ARM
#include <arm_neon.h>

#define TARGET
#define KERNELS noria_neon
enum { LANES = 4, FEW_TOKENS = 8, DOT_TOKENS = 4, PANEL_VECTORS = 4, PANEL_OUTPUTS = 6 };

typedef float32x4_t vec;
#define v_zero() vdupq_n_f32(0)
#define v_splat vdupq_n_f32
#define v_add vaddq_f32
#define v_sum vaddvq_f32
#define v_fma(a, b, sum) vfmaq_f32(sum, a, b)
/* Loads and stores go by bytes, because a tile may start at any address. */
#define v_load(p) vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)(p)))
#define v_store(p, v) vst1q_u8((uint8_t *)(p), vreinterpretq_u8_f32(v))
#define HALVES(p) vld1_u8((const uint8_t *)(p))
#define v_load_bf16(p) vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(HALVES(p)), 16))
#define v_load_f16(p) vcvt_f32_f16(vreinterpret_f16_u8(HALVES(p)))
#define v_store_f16(p, v) vst1_u8((uint8_t *)(p), vreinterpret_u8_f16(vcvt_f16_f32(v)))

#include "kernels.h"
#endif
