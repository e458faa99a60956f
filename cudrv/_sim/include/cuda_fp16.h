#pragma once

#include "cudrv_sim_narrow.h"

CUDRV_SIM_NARROW(__half, __half2, half, 10)
typedef __half half, nv_half, __nv_half;
typedef __half2 half2, nv_half2, __nv_half2;
