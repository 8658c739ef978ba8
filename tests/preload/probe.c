/*
 * Does what its arguments say, and prints what comes of it.
 *
 *   open FILE, open-global FILE    dlopen
 *   close                          dlclose of the last one that was opened
 *   from FILE                      later look-ups are made by that loaded copy of library.c
 *   find WHERE NAME                dlsym in "opened", "program", "default" or "next"; prints the file that has it
 *   find-linked                    the same for the cuDeviceTotalMem_v2 that it was linked to
 *   ask NAME VERSION               cuGetProcAddress_v2 of the last one that was opened; prints the file too
 *   call, call-with-nulls          calls what was found
 *   call-linked                    calls cuDeviceTotalMem_v2 by linking
 *   loaded FILE                    prints whether it is loaded
 *   state                          prints its numbers of threads and descriptors
 */
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>

#include "tests/preload/helper.h"

#pragma weak cuDeviceTotalMem_v2

static void *opened, *found;
static void (*library_find)(void *handle, const char *name, void **found);

static void *must(void *pointer)
{
    if (!pointer) {
        fprintf(stderr, "probe: %s\n", dlerror());
        exit(1);
    }
    return pointer;
}

static void find(const char *where, const char *name)
{
    void *handle = same_text(where, "opened")    ? opened
                   : same_text(where, "program") ? must(dlopen(NULL, RTLD_NOW))
                   : same_text(where, "next")    ? RTLD_NEXT
                                                 : RTLD_DEFAULT;

    errno = EDOM;
    if (library_find)
        library_find(handle, name, &found);
    else
        found = dlsym(handle, name);
    bool errno_changed = errno != EDOM;
    const char *error = dlerror();
    bool error_is_right = found ? !error : error && strstr(error, name);

    printf("%s%s%s\n", file_of(found), error_is_right ? "" : " with a wrong dlerror",
           found && errno_changed ? " with a changed errno" : "");
}

static void ask(const char *name, const char *version)
{
    int (*get)(const char *, void **, int, unsigned long, int *) = must(dlsym(opened, "cuGetProcAddress_v2"));
    int result = get(name, &found, (int)strtol(version, NULL, 10), 0, NULL);

    printf("%d %s\n", result, file_of(found));
}

/* Any function of the stubs can be called so. */
static void call(void *function, void *argument)
{
    int (*any)(void *, void *, void *, void *, void *, void *) = must(function);

    errno = EDOM;
    int result = any(argument, argument, argument, argument, argument, argument);
    bool errno_changed = errno != EDOM;

    printf("%d%s%s\n", result, dlerror() ? " with a dlerror" : "", errno_changed ? " with a changed errno" : "");
}

static void print_loaded(const char *file)
{
    void *handle = dlopen(file, RTLD_NOW | RTLD_NOLOAD);

    puts(handle ? "loaded" : "not loaded");
    if (handle)
        dlclose(handle);
}

static unsigned count_entries(const char *path)
{
    DIR *folder = must(opendir(path));
    unsigned count = 0;

    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

int main(int argc, char **argv)
{
    static char buffer[BUFSIZ];
    static long zeros[64];

    /* Otherwise the first line would ask whether the output is a terminal, and change errno. */
    setvbuf(stdout, buffer, _IOFBF, sizeof(buffer));
    for (char **word = argv + 1; word < argv + argc; word++) {
        if (same_text(*word, "open")) {
            opened = must(dlopen(*++word, RTLD_NOW));
        } else if (same_text(*word, "open-global")) {
            opened = must(dlopen(*++word, RTLD_NOW | RTLD_GLOBAL));
        } else if (same_text(*word, "close")) {
            dlclose(must(opened));
        } else if (same_text(*word, "from")) {
            library_find = must(dlsym(must(dlopen(*++word, RTLD_NOW | RTLD_NOLOAD)), "library_find"));
        } else if (same_text(*word, "find")) {
            find(word[1], word[2]);
            word += 2;
        } else if (same_text(*word, "find-linked")) {
            found = (void *)cuDeviceTotalMem_v2;
            puts(file_of(found));
        } else if (same_text(*word, "ask")) {
            ask(word[1], word[2]);
            word += 2;
        } else if (same_text(*word, "call")) {
            call(found, zeros);
        } else if (same_text(*word, "call-with-nulls")) {
            call(found, NULL);
        } else if (same_text(*word, "call-linked")) {
            call((void *)cuDeviceTotalMem_v2, zeros);
        } else if (same_text(*word, "loaded")) {
            print_loaded(*++word);
        } else if (same_text(*word, "state")) {
            printf("%u %u\n", count_entries("/proc/self/task"), count_entries("/proc/self/fd"));
        } else {
            return 2;
        }
    }
    return 0;
}
