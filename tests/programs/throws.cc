#include <cstdio>

struct Guard {
    ~Guard() { std::printf("unwound "); }
};

template <typename T> __attribute__((noinline)) T inner(T limit) {
    T sum = 0;
    for (T i = 0; i < limit; ++i)
        if ((sum += i * i) > 100) throw sum;
    return sum;
}

__attribute__((noinline)) long middle(long limit) {
    long sum = 0;
    for (long i = 0; i < limit; ++i) sum += inner(i) + std::printf("%s", i % 4 ? "" : ".");
    return sum;
}

int main(int argc, char **) {
    try {
        Guard guard;
        middle(argc + 20);
    } catch (long sum) {
        std::printf("%ld\n", sum);
    }
}
