/* Makes the look-ups on its input, each "'NAME' VERSION FLAGS", through both forms of cuGetProcAddress. */
#include <stdlib.h>

#include "tests/preload/helper.h"

typedef int get_call(const char *name, void **out, int version, unsigned long flags);
typedef int get_v2_call(const char *name, void **out, int version, unsigned long flags, int *status);

static struct answer ask(get_call *get, const char *name, int version, unsigned flags)
{
    struct answer answer = {0};

    answer.result = get(name, &answer.function, version, flags);
    return answer;
}

static struct answer ask_v2(get_v2_call *get, const char *name, int version, unsigned flags)
{
    struct answer answer = {.status = -1};

    answer.result = get(name, &answer.function, version, flags, &answer.status);
    return answer;
}

int main(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver)
        return 1;

    get_call *own = libc_dlsym()(driver, "cuGetProcAddress"), *hooked = dlsym(driver, "cuGetProcAddress");
    get_v2_call *own_v2 = libc_dlsym()(driver, "cuGetProcAddress_v2"),
                *hooked_v2 = dlsym(driver, "cuGetProcAddress_v2");
    if (!own || !hooked || !own_v2 || !hooked_v2)
        return 1;

    for (char line[256]; fgets(line, sizeof(line), stdin);) {
        char *name = line + 1, *rest = strchr(name, '\'');
        *rest++ = '\0';
        int version = (int)strtol(rest, &rest, 10);
        unsigned flags = (unsigned)strtoul(rest, NULL, 10);

        print_lookup(name, version, flags, ask(own, name, version, flags), ask(hooked, name, version, flags));
        print_lookup(name, version, flags, ask_v2(own_v2, name, version, flags),
                     ask_v2(hooked_v2, name, version, flags));
    }
    return 0;
}
