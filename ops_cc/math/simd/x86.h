// The intrinsics of the instruction set that the file is compiled for, and no others.
//
// GCC takes longer to read all of <immintrin.h> than to compile most kernels. It allows its parts
// only under that header's guard, which is lifted again for whoever includes the whole later.
#pragma once

// GCC 12 mistakes the undefined vectors in its own header for a fault.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#if defined(__clang__) || defined(_IMMINTRIN_H_INCLUDED)
#include <immintrin.h>
#else
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED
// clang-format off
#ifdef __AVX2__
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
#endif
#ifdef __AVX512F__
#include <avx512fintrin.h>
#endif
// clang-format on
#undef _IMMINTRIN_H_INCLUDED
#endif

#pragma GCC diagnostic pop
