/* Nested scopes in loops, for a debugger to tell apart. */
volatile int sink;

int run(int n, int *p) {
    int sum = 0;
    while (n--) {
        int limit = *p++;
        for (int i = 0; i < limit; i++) {
            if (i & sink) {
                int odd = i * 5;
                sum += odd;
            } else {
                int square = i * i;
                if (square > 900) break;
                sink = square;
            }
        }
    }
    return sum;
}
