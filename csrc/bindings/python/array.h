// The binding handles every array as a NumPy array, and array.c is the one file that includes
// NumPy's headers. The others see an array through the plain description below.
//
// Functions that return an int give 0, or -1 with an exception. Those that return an object give a
// new reference, unless they say that it is borrowed.
#ifndef JACCL_PYTHON_ARRAY_H
#define JACCL_PYTHON_ARRAY_H

#include "bindings/python/module.h"
#include "bindings/python/spans.h"

#include <stdbool.h>

enum {
    JACCL_PY_MAX_DIMENSIONS = 64,
};

struct jaccl_py_shape {
    int dimensions;
    Py_ssize_t lengths[JACCL_PY_MAX_DIMENSIONS];
};

// Borrows from `object`.
struct jaccl_py_array {
    PyObject *object;
    PyObject *dtype;
    char *data;
    size_t bytes;
    size_t item_bytes;
    const Py_ssize_t *lengths;
    int dimensions;
    uint32_t code; // the dtype, as the engine and the peers know it
    bool plain;    // C-contiguous, and in this machine's byte order
    bool record;   // has fields, between which may lie bytes that are not its own
};

// Another library's array.
struct jaccl_py_memory {
    void *data;
    int dimensions;
    const Py_ssize_t *lengths;
    const Py_ssize_t *strides; // in bytes; NULL for C order
    bool writable;
};

int jaccl_py_array_init(struct jaccl_py_state *state);
bool jaccl_py_array_check(PyObject *object);
int jaccl_py_array_describe(struct jaccl_py_state *state, PyObject *object,
                            struct jaccl_py_array *array);

// How many equal blocks lie along axis 0 of a call's arrays, or 0 if an array is not divided.
struct jaccl_py_block_counts {
    unsigned in_x;
    unsigned in_result;
};

// Tells whether the engine can use these as they are, with nothing to check. They are contiguous
// NumPy arrays of one built-in dtype. `out`, which may be NULL, is writable, has the result's
// shape, and lies apart from x unless it is x's memory and neither is divided. If so, this fills in
// the call's dtype, length and buffers.
bool jaccl_py_arrays_are_simple(PyObject *x, PyObject *out, struct jaccl_py_block_counts blocks,
                                struct jaccl_arguments *call);
// Gives a new array for the result of a call on a simple x, and its memory.
PyObject *jaccl_py_array_new_result(PyObject *x, struct jaccl_py_block_counts blocks, void **data);

// Raises ValueError unless each element can be written, and has memory of its own.
int jaccl_py_array_require_writable(const struct jaccl_py_array *array);

// With `plain`, in this machine's byte order whatever the dtype's.
PyObject *jaccl_py_array_new(PyObject *dtype, int dimensions, const Py_ssize_t *lengths,
                             bool plain);
int jaccl_py_array_copy(PyObject *target, PyObject *source);

// The addresses from an array's lowest byte to its highest. An empty array gives {0, 0}.
struct jaccl_py_range jaccl_py_array_range(PyObject *array);
// Tells whether two arrays have a byte in common: 1, 0, or -1 with an exception.
int jaccl_py_arrays_share(PyObject *first, PyObject *second);

// A view that keeps `owner` alive.
PyObject *jaccl_py_array_over(const struct jaccl_py_memory *memory, PyObject *dtype,
                              PyObject *owner);
PyObject *jaccl_py_array_dtype(PyObject *array); // borrowed
PyObject *jaccl_py_array_owner(PyObject *array); // borrowed

// As numpy.asarray and numpy.dtype. Gives NULL without an exception for what is not a scalar.
PyObject *jaccl_py_array_from_scalar(PyObject *object);
PyObject *jaccl_py_array_from_buffer(PyObject *object);
PyObject *jaccl_py_dtype_from(PyObject *object);
int jaccl_py_dtype_code(struct jaccl_py_state *state, PyObject *dtype, uint32_t *code);

int jaccl_py_shape_from(PyObject *object, struct jaccl_py_shape *shape);
PyObject *jaccl_py_shape_to_tuple(int dimensions, const Py_ssize_t *lengths);

#endif
