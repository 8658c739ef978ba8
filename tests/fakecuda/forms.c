/*
 * The linker fills in this table, so a preloaded library that defines dlsym or a driver's name cannot change it.
 * Leaving out cuda.h lets every call be declared with one type.
 */
#include "tests/fakecuda/forms.h"

#include "tests/fakecuda/fakecuda.h"

/* The public symbol depends on a setting, which cannot be read while the library is being loaded; see event.c. */
#define cuCtxRecordEvent export_cuCtxRecordEvent

#define FORM(name, since, suffix) FAKECUDA_API void name##suffix(void);
#define PER_THREAD FORM
#include "tests/fakecuda/forms.def"
#undef FORM
#undef PER_THREAD

#define FORM(name, since, suffix) {#name, since, false, name##suffix},
#define PER_THREAD(name, since, suffix) {#name, since, true, name##suffix},
const struct form forms[] = {
#include "tests/fakecuda/forms.def" // NOLINT(readability-duplicate-include): it expands differently now
};

const size_t form_count = sizeof(forms) / sizeof(*forms);
