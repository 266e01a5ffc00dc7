int step(int);

int nest(int *cells, int rows, int columns) {
    int sum = 0;
    for (int row = 0; row < rows; ++row) {
        for (int column = 0; column < columns; ++column) sum += cells[column] ^ row;
        if (sum & 1) sum = step(sum);
    }
    return sum;
}
