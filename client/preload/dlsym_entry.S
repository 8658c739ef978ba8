/*
 * dlsym. The C library tells what RTLD_NEXT and RTLD_DEFAULT mean from the return address, so a look-up that is not
 * ours has to reach it by a jump. C cannot promise one.
 *
 * loader_route(handle, name, caller) returns a struct route in two registers: the answer, and where to jump instead.
 */
#if defined(__x86_64__)
#include <cet.h>
#endif

    .text
    .globl dlsym
    .type dlsym, %function
    .p2align 4
dlsym:
    .cfi_startproc
#if defined(__x86_64__)
    _CET_ENDBR
    mov (%rsp), %rdx
    sub $24, %rsp
    .cfi_adjust_cfa_offset 24
    mov %rdi, (%rsp)
    mov %rsi, 8(%rsp)
    call loader_route
    mov (%rsp), %rdi
    mov 8(%rsp), %rsi
    add $24, %rsp
    .cfi_adjust_cfa_offset -24
    test %rdx, %rdx
    jz 1f
    jmp *%rdx
1:  ret
#elif defined(__aarch64__)
    hint #34 /* bti c, in a form that every assembler knows */
    stp x29, x30, [sp, #-32]!
    .cfi_adjust_cfa_offset 32
    .cfi_rel_offset x29, 0
    .cfi_rel_offset x30, 8
    mov x29, sp
    stp x0, x1, [sp, #16]
    mov x2, x30
    bl loader_route
    mov x16, x1 /* a guarded function may be jumped to only through x16 or x17 */
    cbz x16, 1f
    ldp x0, x1, [sp, #16]
1:  ldp x29, x30, [sp], #32
    .cfi_adjust_cfa_offset -32
    .cfi_restore x29
    .cfi_restore x30
    cbz x16, 2f
    br x16
2:  ret
#else
#error "dlsym is not written for this processor"
#endif
    .cfi_endproc
    .size dlsym, . - dlsym

    .section .note.GNU-stack, "", %progbits
