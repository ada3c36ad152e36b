// The definitions of the kernels in list.h, for back ends.
#pragma once

#include "runtime/kernels/cross_entropy.h"
#include "runtime/kernels/dispatch.h"
#include "runtime/kernels/diversity.h"
#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/gather.h"
#include "runtime/kernels/gating.h"
#include "runtime/kernels/groups.h"
#include "runtime/kernels/list.h"
#include "runtime/kernels/load.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/rotary.h"
#include "runtime/kernels/router_losses.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/softmax.h"
#include "runtime/kernels/sums.h"
#include "runtime/kernels/update.h"
