/* As much of Python's interface as the kernel uses. An object is just a number. */

#include <stddef.h>

typedef size_t PyObject;
typedef ptrdiff_t Py_ssize_t;
typedef void (*PyCFunction)(void);
typedef struct { const char *name; void *function; int flags; } PyMethodDef;
typedef struct { int head; const char *name, *doc; int size; PyMethodDef *methods; } PyModuleDef;
enum { PyModuleDef_HEAD_INIT, METH_FASTCALL, METH_O };

#define PyMODINIT_FUNC PyObject *
#define Py_None NULL
#define Py_NewRef(object) NULL
#define Py_BuildValue(...) NULL
#define PyModule_Create(definition) NULL
#define PyBool_FromLong(value) ((value) ? NULL : (PyObject *)1)
#define PyLong_AsSize_t(object) (*(object))
#define PyErr_Occurred() 0
#define PyErr_SetString(kind, message) abort()
#define PyErr_NoMemory() (abort(), NULL)
#define Py_BEGIN_ALLOW_THREADS
#define Py_END_ALLOW_THREADS
