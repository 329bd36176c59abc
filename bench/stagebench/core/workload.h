/* What a workload is, and all that it may use. Workload NAME defines NAME_workload, and has a row in meson.build. */
#ifndef BENCH_WORKLOAD_H
#define BENCH_WORKLOAD_H

#include <inttypes.h>

#include "bench/stagebench/core/app.h"
#include "bench/stagebench/core/io.h"
#include "bench/stagebench/core/options.h"
#include "bench/stagebench/core/pattern.h"
#include "bench/stagebench/core/results.h"

struct workload {
	const char *summary;
	const struct setting *settings;
	const struct preset *presets;
	bool application; /* takes app_settings too */
	/*
	 * Optional and collective, where one command line can stand for several tests: makes the settings those of test
	 * `number`, counted from 0, or returns false if there is none. It leaves run.dir_template as it was typed.
	 */
	bool (*choose_test)(int number);
	/* Optional: works out run.dir_template from the workload's own options. */
	void (*choose_dir)(void);
	/* Collective, before anything is written: refuses what cannot be done, and fills in what was left open. */
	void (*plan)(void);
	/* Collective: one repeat. */
	void (*repeat)(void);
};

#endif
