/* A form is one ABI of a call, as cuGetProcAddress hands it out. This header needs no cuda.h. */
#ifndef FAKECUDA_FORMS_H
#define FAKECUDA_FORMS_H

#include <stdbool.h>
#include <stddef.h>

struct form {
    const char *name; /* without a suffix */
    int since;        /* the version that brought this form */
    bool per_thread;  /* a NULL stream means the thread's own */
    void (*function)(void);
};

/* The forms of one call are in order of version, and a per-thread form follows its plain one. */
extern const struct form forms[];
extern const size_t form_count;

#endif
