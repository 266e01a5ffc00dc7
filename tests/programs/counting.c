/* Calls sum() from loops.clif around whatever its argument names. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

long sum(long *, long);
int codealign_profile_dump(void);
void codealign_profile_reset(void);

static const char *scene = "";
static int is(const char *name) { return !strcmp(scene, name); }
static void call(int times) {
    static long values[4];
    while (times--) sum(values, 4);
}
static void *quit(void *unused) { exit(0); }
static void dump(int signal) { codealign_profile_dump(); }
__attribute__((destructor(101))) static void late(void) { call(is("destructor")); }
/* The code that saves counts must not come here. */
int rename(const char *from, const char *to) { abort(); }

int main(int count, char **arguments) {
    scene = arguments[1];
    call(10);
    if (is("fork"))
        for (int child = 0; child < 3; child++) {
            if (!fork()) {
                call(100);
                exit(0);
            }
            wait(0);
        }
    if (is("chdir") && chdir("/")) return 1;
    if (is("server")) {
        signal(SIGUSR1, dump);
        errno = 77;
        raise(SIGUSR1);
        if (errno != 77) return 1;
        call(5);
        codealign_profile_reset();
        call(1);
        if (codealign_profile_dump() || codealign_profile_dump()) return 1;
        call(1000);
        puts("done");
        fflush(stdout);
        _exit(0);
    }
    if (is("limit")) setrlimit(RLIMIT_FSIZE, &(struct rlimit){atoi(arguments[2]), RLIM_INFINITY});
    puts("done");
    if (is("small-stack")) {
        pthread_t thread;
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, sysconf(_SC_THREAD_STACK_MIN));
        pthread_create(&thread, &attributes, quit, 0);
        pthread_join(thread, 0);
    }
}
