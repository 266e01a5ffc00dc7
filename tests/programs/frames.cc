// Throws through the aligned frame of frames.clif, and prints where that code lies.
#include <cstdint>
#include <cstdio>

extern "C" long call_back(long);

static bool throws;

extern "C" long callback(long value) {
    if (throws && value == 2) throw value;
    return value * value;
}

int main(int argc, char **) {
    // These live in callee-saved registers, which unwinding must restore.
    long a = argc * 3, b = argc * 5, c = argc * 7;
    asm volatile("" : "+r"(a), "+r"(b), "+r"(c));
    long sum = call_back(4), caught = 0;
    throws = true;
    try {
        call_back(4);
    } catch (long value) {
        caught = value;
    }
    std::printf("%ld %ld %ld %ld\n", sum, caught, a + b + c, (long)((uintptr_t)&call_back % 64));
}
