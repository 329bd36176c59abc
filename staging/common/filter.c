/* Patterns are matched by following all positions at once, so no pattern takes more than its length times the path's.
 */
#include "staging/common/filter.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* Matches one of its bytes, or with `repeats` any run of them. */
struct pattern_token {
	uint8_t bytes[(UCHAR_MAX + 1) / CHAR_BIT];
	bool repeats;
};

struct rule {
	bool include, anchored, dirs_only;
	bool with_contents; /* ends in a slash and three stars: the directory, and all below it */
	struct pattern_token *tokens;
	size_t nr_tokens;
};

static void token_add(struct pattern_token *token, unsigned char byte)
{
	token->bytes[byte / CHAR_BIT] |= 1U << (byte % CHAR_BIT);
}

static bool token_has(const struct pattern_token *token, unsigned char byte)
{
	return token->bytes[byte / CHAR_BIT] & (1U << (byte % CHAR_BIT));
}

/* Adds every byte but the slash that the shell pattern `one`, of `len` bytes, matches. */
static void token_add_matching(struct pattern_token *token, const char *one, size_t len)
{
	char *pattern = xasprintf("%.*s", (int)len, one);

	for (unsigned int byte = 1; byte <= UCHAR_MAX; byte++) {
		const char text[] = { (char)byte, '\0' };

		if (byte != '/' && !fnmatch(pattern, text, 0))
			token_add(token, byte);
	}
	free(pattern);
}

/* The length of the bracket expression at `text`, or 0 if it is not closed. */
static size_t bracket_len(const char *text)
{
	const char *at = text + 1;

	at += *at == '!' || *at == '^';
	at += *at == ']';
	for (; *at && *at != ']'; at++) {
		if (at[0] == '[' && at[1] == ':' && strstr(at + 2, ":]"))
			at = strstr(at + 2, ":]") + 1;
		else if (at[0] == '\\' && at[1])
			at++;
	}
	return *at ? (size_t)(at + 1 - text) : 0;
}

/* Returns how many bytes of `text` the token took, or 0 if it is malformed. */
static size_t token_parse(struct pattern_token *token, const char *text, bool escapes)
{
	size_t len = 1;

	if (*text == '*') {
		len = strspn(text, "*");
		token->repeats = true;
		token_add_matching(token, "?", 1);
		if (len > 1)
			token_add(token, '/');
	} else if (*text == '?' || *text == '[') {
		len = *text == '[' ? bracket_len(text) : 1;
		token_add_matching(token, text, len);
	} else {
		len += escapes && text[0] == '\\' && text[1];
		token_add(token, text[len - 1]);
	}
	return len;
}

static int rule_parse(struct rule *rule, char *text)
{
	/* As in rsync, a backslash is itself in a pattern without wildcards. */
	bool escapes = strpbrk(text, "*?[");
	size_t len = strlen(text);

	if (len > 1 && text[len - 1] == '/') {
		rule->dirs_only = true;
		text[--len] = '\0';
	}
	if (len > 4 && !strcmp(text + len - 4, "/***")) {
		rule->with_contents = true;
		text[len - 4] = '\0';
	}
	rule->anchored = *text == '/';
	text += rule->anchored;
	/* Leading directories may be none at all, which is what an unanchored pattern means already. */
	if (!rule->anchored && !strncmp(text, "**/", 3) && text[3])
		text += 3;
	rule->tokens = xcalloc(len + 1, sizeof(*rule->tokens));
	while (*text) {
		size_t taken = token_parse(&rule->tokens[rule->nr_tokens++], text, escapes);

		if (!taken)
			return -EINVAL;
		text += taken;
	}
	return rule->nr_tokens ? 0 : -EINVAL;
}

size_t filter_sign_len(const char *pattern)
{
	return (pattern[0] == '+' || pattern[0] == '-') && pattern[1] == ' ' ? 2 : 0;
}

int filter_add(struct filter *filter, bool include, const char *pattern)
{
	struct rule rule = { .include = filter_sign_len(pattern) ? pattern[0] == '+' : include };
	char *text;
	int err;

	if (strlen(pattern) > PATTERN_MOST_BYTES || filter->count >= FILTER_MOST_RULES)
		return -E2BIG;
	text = xstrdup(pattern + filter_sign_len(pattern));
	err = rule_parse(&rule, text);
	free(text);
	if (err) {
		free(rule.tokens);
		return err;
	}
	filter->rules = xrealloc(filter->rules, (filter->count + 1) * sizeof(rule));
	filter->rules[filter->count++] = rule;
	return 0;
}

void filter_clear(struct filter *filter)
{
	for (size_t i = 0; i < filter->count; i++)
		free(filter->rules[i].tokens);
	free(filter->rules);
	*filter = (struct filter){ 0 };
}

/* Takes `reached` past one byte of a path. */
static void rule_step(const struct rule *rule, bool *reached, char byte)
{
	reached[rule->nr_tokens] = false;
	for (size_t i = rule->nr_tokens; i-- > 0;) {
		bool takes = reached[i] && token_has(&rule->tokens[i], byte);

		reached[i] = takes && rule->tokens[i].repeats;
		reached[i + 1] |= takes;
	}
	reached[0] |= byte == '/' && !rule->anchored;
}

/* `signs` may be NULL. Else each directory on the way that matches gets '+' or '-' at its slash, if it has none yet. */
static bool rule_matches(const struct rule *rule, const char *path, bool is_dir, char *signs)
{
	bool reached[PATTERN_MOST_BYTES + 1], within = false;
	const size_t last = rule->nr_tokens;

	memset(reached, 0, last + 1);
	reached[0] = true;
	for (size_t at = 0;; at++) {
		for (size_t i = 0; i < last; i++)
			reached[i + 1] |= reached[i] && rule->tokens[i].repeats;
		if (!path[at])
			break;
		if (path[at] == '/' && (within || reached[last])) {
			within = rule->with_contents;
			if (signs && !signs[at])
				signs[at] = rule->include ? '+' : '-';
		}
		rule_step(rule, reached, path[at]);
	}
	if (rule->dirs_only && !is_dir)
		return false;
	return within || (reached[last] && (is_dir || !rule->with_contents));
}

bool filter_admits(const struct filter *filter, const char *path, bool is_dir)
{
	for (size_t i = 0; i < filter->count; i++)
		if (rule_matches(&filter->rules[i], path, is_dir, NULL))
			return filter->rules[i].include;
	return true;
}

bool filter_reaches(const struct filter *filter, const char *path, bool is_dir)
{
	const size_t len = strlen(path);
	char *signs = xcalloc(len + 1, 1);
	bool reached;

	for (size_t i = 0; i < filter->count; i++)
		if (rule_matches(&filter->rules[i], path, is_dir, signs) && !signs[len])
			signs[len] = filter->rules[i].include ? '+' : '-';
	reached = !memchr(signs, '-', len + 1);
	free(signs);
	return reached;
}
