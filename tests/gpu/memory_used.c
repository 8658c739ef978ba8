/* For each line of its input, prints how many bytes of the first GPU are in use, as the driver tells it. */
#include <stdio.h>

#include "tests/gpu/driver.h"

int main(void)
{
    device_make_current(0);
    for (int c; (c = getchar()) != EOF;) {
        size_t free_bytes, total;

        if (c != '\n')
            continue;
        CU_MUST(CU(cuMemGetInfo)(&free_bytes, &total));
        printf("%zu\n", total - free_bytes);
        fflush(stdout);
    }
    return 0;
}
