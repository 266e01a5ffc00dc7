/* Distances between labels, which no relocation marks, and a function that must stay aligned. */
#include <stdio.h>

volatile long seen;
void *volatile destination;

__attribute__((noinline)) long plain(long count) {
    while (seen < count) seen++;
    return seen;
}

__attribute__((noinline, aligned(128))) long wide(long count) {
    while (seen > count) seen--;
    return seen;
}

__attribute__((noinline)) long threaded(int step, long count) {
    static const short distances[] = {0, &&doubling - &&counting, &&done - &&counting};
    static void *volatile origin = &&counting;
    long total = 1;
    destination = (char *)origin + distances[step];
    if (seen == -1) goto doubling;
    if (seen == -2) goto done;
    goto *destination;
counting:
    for (long turn = 0; turn < count; turn++) total += seen + turn;
doubling:
    for (long turn = 0; turn < count; turn++) total = 2 * total + seen;
done:
    return total;
}

int main(void) {
    long (*volatile pointer)(long) = wide;
    printf("%ld %ld\n", plain(5) + wide(2), (long)pointer % 128);
    for (int step = 0; step < 3; step++) printf("%ld\n", threaded(step, 3));
}
