/* Makes one call of the kernel, from standard input. emulation.py is the other side. */

#include "integer/kernel.c"
#include <stdio.h>

int main(void) {
    size_t head[2], values[MOST_ARGUMENTS], bytes[MOST_ARGUMENTS];
    PyObject *arguments[MOST_ARGUMENTS];
    fread(head, sizeof head, 1, stdin);
    fread(values, sizeof(size_t), head[1], stdin);
    fread(bytes, sizeof(size_t), head[1], stdin);
    for (size_t i = 0; i < head[1]; i++) {
        if (bytes[i]) fread((void *)(values[i] = (size_t)malloc(bytes[i])), 1, bytes[i], stdin);
        arguments[i] = values + i;
    }
    PyInit__kernel();
    putchar((head[0] ? multiply : convolve)(NULL, arguments, head[1]) == NULL);
    fwrite((void *)values[4], 1, bytes[4], stdout);
}
