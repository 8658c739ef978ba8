/* A user's program, in what C and C++ have in common. */
#include <gpupool/gpupool.h>
#include <stdio.h>
#include <string.h>

/* The library has a function of this name inside. It must neither clash with this one nor call it. */
int error_format(void);
int error_format(void)
{
    return puts("the library called the program's error_format");
}

int main(void)
{
    gpupool *pool = NULL;
    void *memory = NULL;

    if (gpupool_connect(NULL, &pool) != GPUPOOL_OK || gpupool_alloc(pool, GPUPOOL_HOST, 4096, &memory) != GPUPOOL_OK) {
        fprintf(stderr, "%s\n", gpupool_last_error());
        return 1;
    }
    memset(memory, 1, 4096);
    printf("%s %s %s", GPUPOOL_VERSION, gpupool_version(), gpupool_status_name(gpupool_free(pool, memory)));
    printf(" %s\n", gpupool_status_name(gpupool_free(pool, memory)));
    gpupool_disconnect(pool);
    return 0;
}
