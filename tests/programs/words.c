/* A WASI command that runs much of the C library: regular expressions, sorting, and reading and printing numbers. */
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int by_text(const void *a, const void *b) { return strcmp(a, b); }

int main(void) {
    static char lines[200][64];
    regex_t number;
    regmatch_t parts[2];
    double sum = 0;
    regcomp(&number, "([0-9]+\\.[0-9]*(e[-+][0-9]+)?)", REG_EXTENDED);
    for (int at = 0; at < 200; at++) {
        time_t time = at * 86400L * 37;
        size_t len = strftime(lines[at], 24, "%a %b %j %y ", gmtime(&time));
        snprintf(lines[at] + len, 40, at % 3 ? "%g|%x" : "%e|%o", at * 7919 % 1000 / 3.0, at);
    }
    qsort(lines, 200, sizeof lines[0], by_text);
    for (int at = 0; at < 200; at++)
        if (!regexec(&number, lines[at], 2, parts, 0)) sum += strtod(lines[at] + parts[1].rm_so, NULL);
    printf("%s\n%s\n%.6f\n", lines[0], lines[199], sum);
    fflush(stdout);
    abort();
}
