/* Differentiates a graph, in reverse mode. */
#ifndef RG_FUNCTION_DERIVE_H
#define RG_FUNCTION_DERIVE_H

#include "function/graph.h"

/* The most that one node adds. */
enum { RG_NODES_FOR_A_DERIVATIVE = 10 };

/* Appends nodes, and sets graph->slope and each active node's `derivative`. */
void rg_derive(rg_graph *graph);

#endif
