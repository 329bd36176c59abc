#include "fs/net/gate.h"

struct gate gate;
