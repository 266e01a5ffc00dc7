/* Makes the calls in one file and writes their results to another.
 * A call is a function index and a slot count, 32 bits each, then its 16-byte slots. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

void codealign_call(uint32_t function, void *slots);

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    FILE *calls = fopen(argv[1], "rb"), *results = fopen(argv[2], "wb");
    if (!calls || !results) return 2;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    uint32_t header[2];
    while (fread(header, sizeof header, 1, calls) == 1) {
        size_t size = (size_t)header[1] * 16;
        void *slots = aligned_alloc(16, size);
        if (!slots || fread(slots, size, 1, calls) != 1) return 2;
        alarm(atoi(argv[3]));
        codealign_call(header[0], slots);
        fwrite(slots, size, 1, results);
        fflush(NULL);
        free(slots);
    }
    return 0;
}
