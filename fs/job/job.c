#include "fs/job/job.h"

struct job job;
