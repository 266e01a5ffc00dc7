#include <stdio.h>

double relay(signed char, float, unsigned, double, unsigned short, long, float, signed char, double, int);
double bias[2] = {0, 1000};

double reversed(int j, double i, signed char h, float g, long f, unsigned short e, double d,
                unsigned c, float b, signed char a) {
    printf("%d %g %u %g %d %ld %g %d %g %d ", a, b, c, d, e, f, g, h, i, j);
    return 0.25;
}

int main(void) {
    printf("%g\n", relay(-1, 2.5f, 4000000000u, 4.5, 65535, -6, 7.5f, -8, 9, -10));
}
