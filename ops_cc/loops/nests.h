// All that the C++ for a formula is written in.
#pragma once

#include "loops/cpu.h"
#include "loops/memos.h"
#include "loops/pairs.h"
#include "loops/searches.h"
#include "loops/wide_sums.h"
