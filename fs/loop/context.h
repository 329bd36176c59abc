/* Stacks, and switching between them, in a way that the sanitizers can follow. For the loop's use only. */
#ifndef STAGEFS_LOOP_CONTEXT_H
#define STAGEFS_LOOP_CONTEXT_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <ucontext.h>

struct context {
	ucontext_t registers;
	jmp_buf resume;
	bool can_resume;
	void *stack;
	size_t stack_bytes;
	void *sanitizer_fiber;
};

/* Describes the calling thread's own stack. */
void context_of_thread(struct context *context);
/* Makes a stack on which `entry` runs at the first switch. It calls context_entered() first, and never returns. */
void context_create(struct context *context, void (*entry)(void));
void context_entered(void);
/* Whether the processor checks returns against a second stack. libc makes one for each context, and never frees it. */
bool context_has_shadow_stack(void);
void context_destroy(struct context *context);
void context_switch(struct context *from, struct context *to);

#endif
