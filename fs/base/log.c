#include "fs/base/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "fs/base/util.h"

void log_line(const char *level, const char *format, ...)
{
	struct timespec now = ns_to_timespec(realtime_ns());
	char date[32], text[2048];
	va_list args;
	struct tm utc;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	strftime(date, sizeof(date), "%FT%T", gmtime_r(&now.tv_sec, &utc));
	fprintf(stderr, "%s.%03dZ %s: %s\n", date, (int)(now.tv_nsec / NS_PER_MS), level, text);
}
