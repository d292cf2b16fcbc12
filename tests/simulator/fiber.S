/* See fiber.h. Unlike swapcontext, this makes no system call. */
    .text
    .globl fiber_start, fiber_switch

.macro suspend
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
.endm

.macro resume fiber
    mov \fiber, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
.endm

    .type fiber_start, @function
fiber_start:
    suspend
    mov %rdi, %rbx
    mov %rsi, %rsp
    mov %rcx, %rdi
    call *%rdx
    resume (%rbx)

    .type fiber_switch, @function
fiber_switch:
    suspend
    resume %rsi

    .section .note.GNU-stack, "", @progbits
