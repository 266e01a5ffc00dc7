/* Two interpreter loops, each around a switch, and a tail call through a pointer among them. */
int step(int);

#define MACHINE(code) \
    for (int op; (op = *code++) != 99;) switch (op) { \
        case 0: x += step(1); break; \
        case 1: x ^= step(7); break; \
        case 2: x = step(x) * 3; break; \
        case 3: x -= step(x); break; \
        case 4: x <<= step(2); break; \
        case 5: if (x > 7) return leave(x); x = step(9); break; \
        default: __builtin_unreachable(); \
    }

int run(const int *first, const int *second, int x, int (*leave)(int)) {
    MACHINE(first)
    MACHINE(second)
    return x;
}
