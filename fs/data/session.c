#include "fs/data/session.h"
