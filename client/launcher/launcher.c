/*
 * What a container has on its PATH as gpupoolctl. It starts the machine's own gpupoolctl with the machine's loader and
 * libraries, which are mounted beside it, so the image may have any C library or none. A static gpupoolctl would not
 * do, since it could not load the container's libcuda.
 *
 * It links no C library and has no relocations, so no table here may hold a pointer.
 */
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>

#include "common/container.h"

#define LOADER CONTAINER_LIBRARIES "/" CONTAINER_LOADER
#define SEARCH_VARIABLE "LD_LIBRARY_PATH="

enum {
    EXIT_CANNOT_RUN = 126,
    STANDARD_ERROR = 2,
};

/* `stack` is as the kernel made it: the count of arguments, the arguments, NULL, the variables, NULL. */
_Noreturn void launch(char **stack);

#if defined(__x86_64__)
__asm__(".text\n.globl _start\n_start: xor %ebp, %ebp\n mov %rsp, %rdi\n call launch");

static void call_kernel(long number, long a, long b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
}
#elif defined(__aarch64__)
__asm__(".text\n.globl _start\n_start: mov x29, #0\n mov x0, sp\n bl launch");

static void call_kernel(long number, long a, long b, long c)
{
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;

    __asm__ volatile("svc #0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
}
#else
#error "the launcher is not written for this processor"
#endif

static bool starts_with(const char *text, const char *start)
{
    while (*start && *text == *start)
        text++, start++;
    return !*start;
}

static size_t length_of(const char *text)
{
    size_t length = 0;

    while (text[length])
        length++;
    return length;
}

static char *join(char *out, const char *first, const char *second)
{
    char *end = out;

    while (*first)
        *end++ = *first++;
    while ((*end++ = *second++))
        continue;
    return out;
}

/* The result lasts until the calling function returns. */
#define JOINED(literal, text) join(__builtin_alloca(sizeof(literal) + length_of(text)), literal, text)

void launch(char **stack)
{
    size_t n_arguments = (size_t)stack[0];
    char **arguments = stack + 1, **variables = arguments + n_arguments + 1;
    char *search_path = CONTAINER_LIBRARIES;

    /* The loader's option replaces the variable, which is how some images find libcuda. */
    for (char **variable = variables; *variable; variable++) {
        if (starts_with(*variable, SEARCH_VARIABLE) && (*variable)[sizeof(SEARCH_VARIABLE) - 1])
            search_path = JOINED(CONTAINER_LIBRARIES ":", *variable + sizeof(SEARCH_VARIABLE) - 1);
        else if (starts_with(*variable, "LD_PRELOAD="))
            *variable = JOINED(HIDING_PREFIX, *variable);
    }

    char **command = (char **)__builtin_alloca((n_arguments + 5) * sizeof(char *)), **next = command;
    *next++ = LOADER;
    *next++ = "--library-path";
    *next++ = search_path;
    *next++ = CONTAINER_LIBRARIES "/gpupoolctl";
    for (size_t i = 1; i < n_arguments; i++)
        *next++ = arguments[i];
    *next = NULL;
    call_kernel(SYS_execve, (long)LOADER, (long)command, (long)variables);

    static const char complaint[] = "gpupoolctl: cannot run " LOADER "; mount gpupool's tools at " CONTAINER_TOOLS "\n";
    call_kernel(SYS_write, STANDARD_ERROR, (long)complaint, sizeof(complaint) - 1);
    call_kernel(SYS_exit, EXIT_CANNOT_RUN, 0, 0);
    __builtin_unreachable();
}
