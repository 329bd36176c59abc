/* The daemon's log: one dated line a call, on standard error. Any thread may call. */
#ifndef STAGEFS_BASE_LOG_H
#define STAGEFS_BASE_LOG_H

void log_line(const char *level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_info(...) log_line("info", __VA_ARGS__)
#define log_warning(...) log_line("warning", __VA_ARGS__)
#define log_error(...) log_line("error", __VA_ARGS__)

#endif
