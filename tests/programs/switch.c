/* A jump table, a computed goto, local calls and a thread-local: all that realign must follow. */
#include <execinfo.h>
#include <stdio.h>

static __thread long calls;

__attribute__((noinline)) static long twice(long x) { return ++calls, x * 2; }

__attribute__((noinline)) static long pick(int which, long x) {
    switch (which) {
    case 0: x += 3; /* falls through */
    case 1: return twice(x) + 1;
    case 2: return x ^ 85;
    case 3: for (int i = 0; i < x % 7; ++i) x += twice(i); return x;
    case 4: return x / 3;
    case 5: return twice(x - 1);
    default: return -x;
    }
}

__attribute__((noinline)) static long interpret(const char *program) {
    static const void *const operations[] = {&&done, &&add, &&shift};
    long value = 1;
    goto *operations[(int)*program];
add:
    value += pick(value & 7, value);
    goto *operations[(int)*++program];
shift:
    value <<= 1;
    goto *operations[(int)*++program];
done:
    return value;
}

__attribute__((noinline)) static int depth(int more) {
    void *frames[32];
    int found = more ? depth(more - 1) : backtrace(frames, 32);
    return calls += more, found;
}

int main(int argc, char **argv) {
    long sum = 0;
    for (int i = 0; i < 40; ++i) sum += pick(i % 8, i + argc);
    sum += interpret(argv ? "\1\2\1\1\2\1" : "\1");
    int frames = depth(5) - depth(0);
    printf("%ld %ld %d\n", sum, calls, frames);
}
