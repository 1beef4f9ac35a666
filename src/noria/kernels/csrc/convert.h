/* Between stored numbers and floats. Nothing here touches a byte beyond `count` items. */

TARGET INLINE vec load_as(const char *source, int type) {
    return type == F32 ? v_load(source) : type == BF16 ? v_load_bf16(source) : v_load_f16(source);
}

/* Fewer than LANES items, followed by zeros. */
TARGET static vec load_tail(const char *source, int type, int64_t count) {
    char padded[4 * LANES] = {0};
    memcpy(padded, source, count * ITEM_BYTES(type));
    return load_as(padded, type);
}

/* Fills `target` with zeros up to the next whole vector. */
TARGET INLINE void widen(float *target, const char *source, int type, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        v_store(target + i, load_as(source + i * ITEM_BYTES(type), type));
    if (i < count) v_store(target + i, load_tail(source + i * ITEM_BYTES(type), type, count - i));
}

/* Rounds to nearest, ties to even, as torch does. `source` is readable up to a whole vector. */
TARGET INLINE void narrow(char *target, int type, const float *source, int64_t count) {
    if (type == F32) {
        memcpy(target, source, 4 * count);
    } else if (type == BF16) {
        for (int64_t i = 0; i < count; i++) {
            uint32_t bits;
            memcpy(&bits, source + i, 4);
            uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            ((uint16_t *)target)[i] = (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded);
        }
    } else {
        for (int64_t i = 0; i < count; i += LANES) {
            char halves[2 * LANES];
            v_store_f16(halves, v_load(source + i));
            memcpy(target + 2 * i, halves, 2 * MIN(LANES, count - i));
        }
    }
}

/* Finishes `count` outputs of one token. */
TARGET INLINE void emit(const Product *p, int64_t token, int64_t first, float *sums, int64_t count) {
    if (p->bias)
        for (int64_t i = 0; i < count; i++) sums[i] += p->bias[first + i];
    narrow(p->out + (token * p->rows + first) * ITEM_BYTES(p->out_type), (int)p->out_type, sums, count);
}

static const Piece NO_PIECE = {0, 0, 0};

/* The `unit`th run of at most job->outputs stored rows. NO_PIECE after the last. */
static Piece rows_of_unit(const Job *job, int64_t unit) {
    int64_t row_bytes = job->product->cols * ITEM_BYTES(job->product->weight_type);
    for (const Piece *piece = job->pieces; piece < job->pieces + job->count; piece++) {
        int64_t skipped = unit * job->outputs;
        if (skipped < piece->rows)
            return (Piece){piece->data + skipped * row_bytes, piece->first_row + skipped,
                           MIN(job->outputs, piece->rows - skipped)};
        unit -= CEIL_DIV(piece->rows, job->outputs);
    }
    return NO_PIECE;
}
