/* A loop, then an if/else of which only the second arm has nothing falling into it. */
int first(void), second(void);

void add_one(int *cells) {
    for (int i = 0; i < 32; ++i) cells[i] += 1;
    if (cells[0] == 1) cells[0] += first();
    else cells[0] += second();
}
