/* The checked longjmp() refuses to go to another stack. */
#undef _FORTIFY_SOURCE
#include "fs/loop/context.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "fs/base/log.h"
#include "fs/base/util.h"

#ifdef __has_feature
#define HAS_FEATURE(name) __has_feature(name)
#else
#define HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || HAS_FEATURE(address_sanitizer)
#define WITH_ASAN
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>
#endif

#if defined(__SANITIZE_THREAD__) || HAS_FEATURE(thread_sanitizer)
#define WITH_TSAN
#include <sanitizer/tsan_interface.h>
#endif

#define STACK_BYTES (256 * KIB)
/* A whole page at every page size. */
#define GUARD_BYTES (64 * KIB)

void context_of_thread(struct context *context)
{
	pthread_attr_t attr;

	memset(context, 0, sizeof(*context));
	if (!pthread_getattr_np(pthread_self(), &attr)) {
		pthread_attr_getstack(&attr, &context->stack, &context->stack_bytes);
		pthread_attr_destroy(&attr);
	}
#ifdef WITH_TSAN
	context->sanitizer_fiber = __tsan_get_current_fiber();
#endif
}

void context_create(struct context *context, void (*entry)(void))
{
	char *area = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);

	if (area == MAP_FAILED || mprotect(area + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE)) {
		log_error("no memory for a stack: %s", strerror(errno));
		abort();
	}
	context->stack = area + GUARD_BYTES;
	context->stack_bytes = STACK_BYTES;
	getcontext(&context->registers);
	context->registers.uc_stack = (stack_t){ .ss_sp = context->stack, .ss_size = STACK_BYTES };
	context->registers.uc_link = NULL;
	/* A context carries a signal mask, and may be made on a thread that takes signals. */
	sigfillset(&context->registers.uc_sigmask);
	sigdelset(&context->registers.uc_sigmask, SIGSEGV);
	sigdelset(&context->registers.uc_sigmask, SIGBUS);
	makecontext(&context->registers, entry, 0);
#ifdef WITH_ASAN
	__lsan_register_root_region(context->stack, STACK_BYTES);
#endif
#ifdef WITH_TSAN
	context->sanitizer_fiber = __tsan_create_fiber(0);
#endif
}

void context_entered(void)
{
#ifdef WITH_ASAN
	__sanitizer_finish_switch_fiber(NULL, NULL, NULL);
#endif
}

/* A processor that lacks the feature takes either instruction for one that does nothing. */
bool context_has_shadow_stack(void)
{
#if defined(__x86_64__)
	uint64_t pointer = 0;

	__asm__ volatile(".byte 0xf3, 0x48, 0x0f, 0x1e, 0xc8" : "+a"(pointer)); /* rdsspq %rax */
	return pointer != 0;
#elif defined(__aarch64__)
	register uint64_t lacks __asm__("x16") = 1;

	__asm__ volatile("hint #40" : "+r"(lacks)); /* chkfeat x16 */
	return !lacks;
#else
	return false;
#endif
}

void context_destroy(struct context *context)
{
#ifdef WITH_ASAN
	__lsan_unregister_root_region(context->stack, STACK_BYTES);
	__asan_unpoison_memory_region(context->stack, STACK_BYTES);
#endif
#ifdef WITH_TSAN
	__tsan_destroy_fiber(context->sanitizer_fiber);
#endif
	munmap((char *)context->stack - GUARD_BYTES, GUARD_BYTES + STACK_BYTES);
}

void context_switch(struct context *from, struct context *to)
{
#ifdef WITH_ASAN
	void *fake_stack;

	__sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
#endif
#ifdef WITH_TSAN
	__tsan_switch_to_fiber(to->sanitizer_fiber, 0);
#endif
#if defined(WITH_ASAN) || defined(WITH_TSAN)
	swapcontext(&from->registers, &to->registers);
#else
	/* Only swapcontext() changes shadow stacks. But it makes a system call for a signal mask that never differs. */
	if (context_has_shadow_stack()) {
		swapcontext(&from->registers, &to->registers);
		return;
	}
	from->can_resume = true;
	if (_setjmp(from->resume))
		return;
	if (to->can_resume)
		_longjmp(to->resume, 1);
	setcontext(&to->registers);
#endif
#ifdef WITH_ASAN
	__sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
#endif
}
