#include "tests/gpu/runtime.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/gpu/driver.h"

struct program_result runtime_open(const void *handle, uint64_t offset, uint64_t size, unsigned char value)
{
    const char *program = device_is_fake() ? "runtime-open-rehearsal" : "runtime-open";
    struct path path = scratch_path("ipc-handle");
    const uint64_t numbers[] = {offset, size, value};
    char words[ARRAY_SIZE(numbers)][24];

    if (access(program_path(program).chars, X_OK) != 0)
        skip_because("there is no %s: the build found no CUDA runtime", program);
    FILE *file = fopen(path.chars, "we");
    MUST(file && fwrite(handle, sizeof(CUipcMemHandle), 1, file) == 1 && fclose(file) == 0);
    for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
        snprintf(words[i], sizeof(words[i]), "%" PRIu64, numbers[i]);
    return program_run(NULL, program, path.chars, words[0], words[1], words[2], NULL);
}
