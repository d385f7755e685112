#include "common/arguments.h"

#define ROW(id, text, ...) [ARG_##id] = {.name = (text), __VA_ARGS__},

const rg_argument rg_arguments[ALL_ARGS] = {RG_CALL_ARGUMENTS(ROW) RG_BACKWARD_ARGUMENTS(ROW)};
