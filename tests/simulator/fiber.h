/* The least that it takes to suspend a call on x86-64. A suspended fiber is its stack pointer. */
#ifndef SIMULATOR_FIBER_H
#define SIMULATOR_FIBER_H

typedef void fiber_entry(const void *argument);

/* Suspends the caller into `*home` and calls `entry` on another stack. When that returns, whatever `*home`
 * holds by then is resumed. */
void fiber_start(void **home, void *stack_top, fiber_entry *entry, const void *argument);

/* Suspends the caller into `*self` and resumes `other`. */
void fiber_switch(void **self, void *other);

#endif
