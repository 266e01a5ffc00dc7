/* Makes the calls in one file and writes their results to another.
 * A call is a function index and a slot count, 32 bits each, then its 16-byte slots. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

void codealign_call(uint32_t function, void *slots);

/* Counting code saves its counts among the program's finalisers, which a signal would skip. */
extern void (*__fini_array_start[])(void), (*__fini_array_end[])(void);

static void finalise_and_die(int number) {
    for (void (**finaliser)(void) = __fini_array_end; finaliser > __fini_array_start;) (*--finaliser)();
    raise(number);
}

static void finalise_on_signals(void) {
    static char stack[1 << 18];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    struct sigaction action = {.sa_handler = finalise_and_die, .sa_flags = SA_ONSTACK | SA_RESETHAND};
    int numbers[] = {SIGILL, SIGTRAP, SIGFPE, SIGSEGV, SIGBUS, SIGABRT, SIGALRM, SIGINT, SIGTERM};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) sigaction(numbers[i], &action, NULL);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
#ifdef COUNTS
    finalise_on_signals();
#endif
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
