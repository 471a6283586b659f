#include "python/link.h"

static PyMethodDef functions[] = {
    {NULL, NULL, 0, NULL},
};

int jaccl_py_host_links_add(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
