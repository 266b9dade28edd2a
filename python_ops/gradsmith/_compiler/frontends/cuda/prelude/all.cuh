// What a user's source may rely on, in place of the headers of CUDA, C++ and the frameworks. It is
// only ever parsed. A function without a body is either known to built_ins.py, or refused by name.

#include "basics.cuh"
#include "math.cuh"
#include "rounding.cuh"
#include "special.cuh"
#include "halves.cuh"
#include "std.cuh"
#include "warps.cuh"
#include "groups.cuh"
#include "cub.cuh"
#include "frameworks.cuh"
