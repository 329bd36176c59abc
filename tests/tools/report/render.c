/*
 * Makes a report out of rows that a test supplies, for jobs that are too large or too long to run. Reads
 * {"rows": [...], "reply": {...}} from standard input, and writes the JSON, the text and the page to its arguments.
 */
#include "tools/stagectl/report/model.h"

int main(int argc, char **argv)
{
	void (*const printers[])(FILE *, const json_t *) = { json_print, report_print_text, report_print_page };
	json_t *input = json_loadf(stdin, 0, NULL), *report;
	int status = 0;

	if (!input || argc != 1 + ARRAY_SIZE(printers))
		return 2;
	report = report_build(json_object_get(input, "rows"), json_object_get(input, "reply"));
	for (size_t i = 0; i < ARRAY_SIZE(printers); i++) {
		FILE *file = fopen(argv[1 + i], "w");

		if (file)
			printers[i](file, report);
		status |= !file || fclose(file) != 0;
	}
	json_decref(report);
	json_decref(input);
	return status;
}
