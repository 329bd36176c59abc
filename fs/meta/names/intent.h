/*
 * A node's share of a change of names, and the log that lets a restart complete or undo it. txn.h has the protocol.
 *
 * A share locks its steps, checks them, and recalls what they will alter. A prepared share is in the intent log, and
 * ends only with the decider's outcome: from the coordinator, or failing that from the decider itself.
 */
#ifndef STAGEFS_META_NAMES_INTENT_H
#define STAGEFS_META_NAMES_INTENT_H

/* Registers the handlers, and locks again what the log holds. */
int intent_serve(void);
/* Starts to ask for the outcome of what the log held. */
void intent_recover(void);

#endif
