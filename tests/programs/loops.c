/* The loops of loops.clif. */
long sum(const long *cells, long count) {
    long total = 0;
    for (const long *end = cells + count; cells != end; ++cells) total += *cells;
    return total;
}

unsigned long hash(const unsigned char *bytes, long count) {
    unsigned long state = 0xcbf29ce484222325;
    for (long index = 0; index < count; ++index) state = (state ^ bytes[index]) * 0x100000001b3;
    return state;
}

double dot(const double *left, const double *right, long count) {
    double total = 0;
    for (long index = 0; index < count; ++index) total += left[index] * right[index];
    return total;
}
