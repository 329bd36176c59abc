/* Failures and warnings, put into words on the node that met them, and queued for its next report. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/mover.h"

#define NOTES_MOST_BYTES (64 * KIB)
/* A path may be 32 KiB long, of which a message shows both ends. */
#define SHOWN_BYTES 1000

static char *shown(const struct mover *mover, const struct folder *dir, const char *name)
{
	char *path = path_join(dir->path, name), *whole;

	if (!dir->in_mount)
		return path;
	whole = xasprintf("%s%s", mover->options.mount, strcmp(path, "/") ? path : "");
	free(path);
	return whole;
}

char *note_path(const struct mover *mover, const struct batch *batch, const struct item *item, enum end end)
{
	return shown(mover, &batch->dir[end], item->name[end]);
}

static char *shortened(char *path)
{
	const size_t len = strlen(path);
	char *brief;

	if (len <= SHOWN_BYTES)
		return path;
	brief = xasprintf("%.*s...%s", SHOWN_BYTES / 2, path, path + len - SHOWN_BYTES / 2);
	free(path);
	return brief;
}

static json_t *taken(char *text)
{
	json_t *json = json_bytes(text);

	free(text);
	return json;
}

/* Takes the note over. */
static void queue(struct mover *mover, json_t *note)
{
	/* Waiting first keeps a report small, however many fibers have something to say. */
	while (mover->notes_bytes > NOTES_MOST_BYTES)
		mover_report(mover);
	mover->notes_bytes += json_dumpb(note, NULL, 0, JSON_COMPACT);
	json_array_append_new(mover->notes, note);
}

static json_t *item_note(const struct mover *mover, const struct batch *batch, const struct item *item,
			 const char *kind)
{
	return json_pack("{s:s, s:o, s:o}", "kind", kind, "source", taken(note_path(mover, batch, item, SOURCE)),
			 "target", taken(note_path(mover, batch, item, TARGET)));
}

static const char *cause(int err)
{
	switch (-err) {
	case E_CHANGED:
		return "It kept changing, in 3 tries";
	case E_MISMATCH:
		return "The copy differs from what was written";
	case E_OURS:
		return "A StageFS mount or store is in the way";
	case E_SPECIAL:
		return "The target is a device, a socket or a FIFO";
	case E_TOO_DEEP:
		return "The path has more than 32768 bytes, or 4096 levels";
	case E_WORKER:
		return "The staging worker process ended, or could not start";
	case E_NO_SPACE_IN_JOB:
		return "No space left in the job's stores";
	case E_LOST:
		return LOST_CAUSE;
	case E_LOST_DIR:
		return "The directory is on a node that does not answer";
	case E_LOST_WAY:
		return "A directory on the way to it is on a node that does not answer";
	case E_LOST_NAMES:
		return "Some of the directory's names are on a node that does not answer";
	case E_INCOMPLETE:
		return "It is incomplete: a part of it was lost with a node";
	case E_NEWER:
		return "The target was written after the command was given, and is left alone";
	case E_UNDRAINED:
		return "It cannot all be written back there; 'stagectl flush' says why";
	case E_TAMPERED:
		return "Someone has shortened or replaced its temporary file";
	case E_PLANTED:
		return "It leads through a link that another user has put in a directory that is open to all";
	case EHOSTDOWN:
		return "Another node does not answer";
	case ESTALE:
		return strerror(ENOENT);
	default:
		return strerror(-err);
	}
}

static const char *advice(int err, const struct batch *batch, const char *step)
{
	switch (-err) {
	case ENOSPC:
	case EDQUOT:
	case E_NO_SPACE_IN_JOB:
		return batch->dir[TARGET].in_mount ? "; remove files from the mount, stage less, or use more nodes"
						   : "; free space there, then repeat the command";
	case EFBIG:
		return "; start the job with a higher `ulimit -f`, or choose a file system that takes such a file";
	case EROFS:
		return "; choose a target that can be written";
	case EACCES:
	case EPERM:
		return "; check the permissions, then repeat the command";
	case ENOENT:
	case ESTALE:
		return strcmp(step, "reading") ? "; was the target removed meanwhile?"
					       : "; check the name, and that nothing removes it meanwhile";
	case ENOTDIR:
		return "; a file is where a directory is needed: move it away, or choose another name";
	case EISDIR:
		return "; a directory is where the file would go: move it away, or choose another name";
	case ELOOP:
		return "; links lead in a circle: exclude one, or leave out --dereference";
	case E_CHANGED:
		return "; repeat the command when its writer has finished";
	case E_NEWER:
		return "; repeat the command to replace it, or choose another target";
	case E_MISMATCH:
	case EIO:
		return "; check that file system, then repeat the command";
	case E_WORKER:
	case EHOSTDOWN:
		return "; see `stagectl status` and the daemons' logs";
	default:
		return "";
	}
}

/* A directory that is lost, or a name that lies behind one: the leader looks for what survives of it. */
static void note_unreachable(struct mover *mover, const struct batch *batch, const struct item *item)
{
	queue(mover,
	      json_pack("{s:s, s:o, s:o, s:i, s:b, s:b}", "kind", "unreachable", "source",
			taken(path_join(batch->dir[SOURCE].path, item->name[SOURCE])), "target",
			taken(path_join(batch->dir[TARGET].path, item->name[TARGET])), "top_len", (int)batch->top_len,
			"is_top", !!(batch->flags & BATCH_TOP), "followed", !!(batch->flags & BATCH_FOLLOWED)));
}

void note_lost_names(struct mover *mover, const struct batch *here)
{
	queue(mover, json_pack("{s:s, s:o, s:o, s:i, s:I, s:i}", "kind", "unreachable", "source",
			       json_bytes(here->dir[SOURCE].path), "target", json_bytes(here->dir[TARGET].path),
			       "top_len", (int)here->top_len, "split_dir", (json_int_t)here->dir[SOURCE].ino, "flags",
			       (int)(here->flags & ~BATCH_FRESH)));
}

static void tell_failure(struct mover *mover, const struct batch *batch, const struct item *item, const char *step)
{
	json_t *note = item_note(mover, batch, item, "failure");
	char *source = shortened(note_path(mover, batch, item, SOURCE));
	char *target = shortened(note_path(mover, batch, item, TARGET));
	const char *why = cause(item->err == -E_LOST && S_ISDIR(item->stamp[SOURCE].mode) ? -E_LOST_DIR : item->err);

	json_object_set_new(note, "cause", json_string(why));
	json_object_set_new(note, "message",
			    taken(xasprintf("%s: cannot stage %s %s to %s: %s (while %s)%s", job.nodes[job.self].host,
					    batch->dir[TARGET].in_mount ? "in" : "out", source, target, why, step,
					    advice(item->err, batch, step))));
	if (item->err == -E_LOST || item->err == -E_LOST_DIR || item->err == -E_LOST_WAY || item->err == -E_LOST_NAMES)
		json_object_set_new(note, "lost", json_true());
	/* The path that a later stage-out must save. Behind a link, that is not known. */
	if (!batch->dir[TARGET].in_mount && !(batch->flags & BATCH_SALVAGED))
		json_object_set_new(note, "failed_out",
				    batch->flags & BATCH_FOLLOWED
					    ? json_true()
					    : taken(path_join(batch->dir[SOURCE].path, item->name[SOURCE])));
	free(source);
	free(target);
	mover->counts[COUNT_FAILED]++;
	queue(mover, note);
}

void note_failure(struct mover *mover, const struct batch *batch, const struct item *item, const char *step)
{
	const uint32_t mode = item->stamp[SOURCE].mode;

	if (item->err == -E_LOST && !batch->dir[TARGET].in_mount && (!mode || S_ISDIR(mode)) &&
	    !(batch->flags & BATCH_SALVAGED) && !(item->flags & ITEM_BY_NUMBER))
		note_unreachable(mover, batch, item);
	else
		tell_failure(mover, batch, item, step);
}

void note_warning(struct mover *mover, const struct batch *batch, const struct item *item, const char *format, ...)
{
	char *source = shortened(note_path(mover, batch, item, SOURCE));
	struct reason words;
	va_list args;

	va_start(args, format);
	vsnprintf(words.text, sizeof(words.text), format, args);
	va_end(args);
	queue(mover,
	      json_pack("{s:s, s:o}", "kind", "warning", "message", taken(xasprintf("%s %s", source, words.text))));
	free(source);
}

void note_lost(struct mover *mover, const struct batch *batch, uint32_t lost)
{
	static const char *const words[] = {
		"modes",
		"exact modification times",
		"extended attributes",
		"symbolic links, so they are skipped",
		"hard links, so they become copies",
		"holes, so they take space",
		"a group that you are not in, so the copies give their new group no more than everyone",
		"ACLs, so the copies give nobody what only those gave",
	};

	for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
		char *dir;

		if (!(lost & ~mover->lost & (1U << i)))
			continue;
		mover->lost |= 1U << i;
		dir = shortened(shown(mover, &batch->dir[TARGET], "."));
		queue(mover, json_pack("{s:s, s:i, s:o}", "kind", "warning", "once", 1 << i, "message",
				       taken(xasprintf("%s cannot keep %s", dir, words[i]))));
		free(dir);
	}
}

void note_once(struct mover *mover, uint32_t bit, const char *format, ...)
{
	struct reason words;
	va_list args;

	if (mover->lost & bit)
		return;
	mover->lost |= bit;
	va_start(args, format);
	vsnprintf(words.text, sizeof(words.text), format, args);
	va_end(args);
	queue(mover,
	      json_pack("{s:s, s:i, s:o}", "kind", "warning", "once", (int)bit, "message", json_bytes(words.text)));
}

void note_plan(struct mover *mover, const struct batch *batch, const struct item *item)
{
	json_t *note = item_note(mover, batch, item, "plan");

	json_object_set_new(note, "bytes", json_integer((json_int_t)item->stamp[SOURCE].size));
	if (!item->stamp[SOURCE].mode)
		json_object_set_new(note, "delete", json_true());
	queue(mover, note);
}
