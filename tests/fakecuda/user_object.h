/* User objects: a program's resources, which graphs keep alive. cuda.core gives one to each graph that it runs. */
#ifndef FAKECUDA_USER_OBJECT_H
#define FAKECUDA_USER_OBJECT_H

#include "tests/fakecuda/graph.h"

void user_objects_copy(struct graph *to, const struct graph *from);
void user_objects_release(struct graph *graph); /* a destructor runs only after the graph's last launch has */

#endif
