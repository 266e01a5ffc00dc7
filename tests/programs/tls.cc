#include <cstdio>

extern "C" {
__thread int counter = 100;
int count(int);
}

int main() {
    int result = count(4);
    std::printf("%d %d\n", result, counter);
}
