#include "net/open.h"
