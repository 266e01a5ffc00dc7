/* Leaves, a switch and a call that does not return: what a table of functions says least about. */
#define APART __attribute__((noinline))

volatile int sink;

APART int one(int x) { return x * 3 + 1; }
APART int two(int x) { return x - sink; }
APART int onward(int x) { return two(x + 1); }
APART void put(int n) { while (n--) sink = n; }
APART _Noreturn void spin(void) { for (;;) sink++; }
APART void give_up(int x) { sink = one(x); spin(); }

APART int pick(int x) {
    switch (x) {
    case 0: return sink + 3;
    case 1: return sink * 5;
    case 2: sink = 7; return 1;
    case 3: return sink ^ 9;
    case 4: sink = x; return 4;
    }
    return 0;
}

int main(void) {
    put(sink);
    if (sink == 99) give_up(sink);
    return one(sink) + onward(sink) + pick(sink) + two(1);
}
