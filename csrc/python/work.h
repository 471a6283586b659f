// Running jobs: to the end, or in the background behind a Work.
#ifndef JACCL_PYTHON_WORK_H
#define JACCL_PYTHON_WORK_H

#include "python/job.h"

extern PyType_Spec jaccl_py_work_spec;

// Gives the method's result, or its Work.
PyObject *jaccl_py_run(struct jaccl_py_group *group, const struct jaccl_py_order *order);

// Lets go of the Works that are done.
void jaccl_py_works_reap(struct jaccl_py_world *world);

#endif
