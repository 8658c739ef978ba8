/* The program that the examples compile. */
#include <gpupool/gpupool.h>

int main(void)
{
    gpupool *pool;

    if (gpupool_connect(NULL, &pool) != GPUPOOL_OK)
        return 1;
    gpupool_disconnect(pool);
    return 0;
}
